"""Builds a run's timeline for plotly.js: its progress above, and its jobs, attempts and use of time below."""

import heapq
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from staffel.report.goodput import CAUSES, SizeSpan
from staffel.report.html.charts.marks import Trace, as_text
from staffel.report.html.content import RunReport
from staffel.report.html.wording import count, duration, event_text, event_title, timestamp, timestamp_milliseconds
from staffel.report.job_history import AttemptPeriod, JobPeriod
from staffel.report.status.run_status import is_fault
from staffel.run.events import Event, Failure, Launched, Saved
from staffel.supervise.diagnosis.verdict import short_list

_Item = TypeVar("_Item")
_LANES = ("Events", "Time", "Attempts", "Jobs")
_INK, _JOB, _ATTEMPT, _NODES = "#39424e", "#56657a", "#d5dce6", "#8a9bb5"
_HOVER_COLUMNS = 70
_MOST_SAVES = 150


@dataclass(frozen=True)
class _Bar:
    start: float
    end: float
    label: str
    about: str


def timeline(report: RunReport, most: int) -> dict[str, Any]:
    """Return the timeline's figure. `most` limits each kind of mark, by keeping the longest or evenly spaced ones."""
    goodput, jobs = report.goodput, report.history.jobs
    attempts, ends = _evenly_chosen(report.history.attempts, most), _attempt_ends(report)
    spans = heapq.nlargest(3 * most, goodput.spans, key=lambda span: span.end - span.start)
    data = [
        _progress(attempts, most),
        _saves(report, most),
        *_events(report, ends, most),
        _bars("Jobs", [_job_bar(job, report) for job in _evenly_chosen(jobs, most)], _JOB, "#ffffff"),
        _bars("Attempts", [_attempt_bar(attempt, ends[attempt.number]) for attempt in attempts], _ATTEMPT, _INK),
    ]
    for name, cause in CAUSES.items():
        bars = [_Bar(span.start, span.end, "", cause.title) for span in spans if span.cause == name]
        data.append(_bars("Time", bars, cause.colour))
    margin = max(0.5, goodput.wall_seconds / 100)
    has_steps = bool(data[0]["x"])
    lanes = {"tickvals": list(range(len(_LANES))), "ticktext": _LANES, "range": [-0.5, len(_LANES) - 0.5]}
    layout = {
        "xaxis": {
            "type": "date",
            "anchor": "y2",
            "range": [timestamp_milliseconds(goodput.start - margin), timestamp_milliseconds(goodput.end + margin)],
        },
        "yaxis": {
            "domain": [0.46, 1] if has_steps else [0.99, 1],
            "visible": has_steps,
            "title": {"text": "step", "standoff": 12, "font": {"size": 11}},
        },
        "yaxis2": {"domain": [0, 0.42 if has_steps else 0.99], "showgrid": False, "fixedrange": True, **lanes},
        "barmode": "overlay",
        "uniformtext": {"mode": "hide", "minsize": 10},
        "showlegend": has_steps,
        "height": 340 if has_steps else 170,
    }
    if report.is_flexible and goodput.size_spans:
        data += _sizes(heapq.nlargest(3 * most, goodput.size_spans, key=lambda span: span.end - span.start))
        layout = _with_room_for_sizes(layout, goodput.size_spans, has_steps=has_steps)
    is_partial = len(spans) < len(goodput.spans) or max(len(report.history.attempts), len(report.failures)) > most
    return {"data": [trace for trace in data if trace["x"]], "layout": layout, "is_partial": is_partial}


def _sizes(spans: Sequence[SizeSpan]) -> list[Trace]:
    """Return a bar for each size, as high as the nodes that train, in front of one for those that are allocated."""
    hovers = [
        _hover(
            f"Ranks on {span.training_nodes:,} of {count(span.allocated_nodes, 'allocated node')}",
            f"{duration(span.end - span.start)} from {timestamp(span.start)}",
        )
        for span in spans
    ]
    bars = {
        "type": "bar",
        "yaxis": "y3",
        "x": [timestamp_milliseconds(span.start) for span in spans],
        "offset": 0,
        "width": [round(1000 * (span.end - span.start)) for span in spans],
        "hovertext": hovers,
        "hoverinfo": "text",
    }
    idle = {"name": "Idle nodes", "marker": {"color": CAUSES["idle_spares"].colour}}
    return [
        bars | idle | {"y": [span.allocated_nodes for span in spans]},
        bars | {"name": "Nodes with ranks", "marker": {"color": _NODES}, "y": [span.training_nodes for span in spans]},
    ]


def _with_room_for_sizes(layout: dict[str, Any], spans: Sequence[SizeSpan], *, has_steps: bool) -> dict[str, Any]:
    """Return the layout with an axis for the nodes, between the steps and the lanes."""
    most = max(span.allocated_nodes for span in spans)
    nodes = {
        "domain": [0.36, 0.58] if has_steps else [0.62, 0.99],
        "range": [0, 1.05 * most],
        "tickvals": sorted({0, most // 2, most}),
        "fixedrange": True,
        "title": layout["yaxis"]["title"] | {"text": "nodes"},
    }
    steps = layout["yaxis"] | ({"domain": [0.63, 1]} if has_steps else {})
    lanes = layout["yaxis2"] | {"domain": [0, 0.32 if has_steps else 0.56]}
    return layout | {"yaxis": steps, "yaxis2": lanes, "yaxis3": nodes, "height": layout["height"] + 110}


def _attempt_ends(report: RunReport) -> dict[int, float]:
    """Return when each attempt ended. A job's last attempt lasts as long as the job, unless it was seen to fail."""
    ends = {attempt.number: attempt.end for attempt in report.history.attempts}
    for job in report.history.jobs:
        ends |= {last.number: _job_end(job, report) for last in job.attempts[-1:] if not last.state.has(Failure)}
    return ends


def _job_end(job: JobPeriod, report: RunReport) -> float:
    return report.goodput.end if job.is_live else job.end


def _progress(attempts: Sequence[AttemptPeriod], most: int) -> Trace:
    times: list[str | None] = []
    steps: list[int | None] = []
    for trained in (attempt.steps for attempt in attempts if attempt.steps.count):
        saved = _evenly_chosen(sorted(trained.saved_step_times.items()), max(1, most // len(attempts)))
        points = dict([(trained.first_step, trained.first_time), *saved, (trained.last_step, trained.last_time)])
        times += [*map(timestamp_milliseconds, points.values()), None]
        steps += [*points, None]
    line = {"color": CAUSES["training"].colour, "width": 2.5}
    return {"name": "Progress", "x": times, "y": steps, "mode": "lines", "line": line, "hoverinfo": "skip"}


def _saves(report: RunReport, most: int) -> Trace:
    """Return the marks of the saves, each at the time when its step ended, not when it was committed."""
    saves = [(attempt.steps, save) for attempt in report.history.attempts for save in attempt.state.all(Saved)]
    shown = _evenly_chosen(saves, min(most, _MOST_SAVES))
    times = [steps.saved_step_times.get(save.step) or save.time for steps, save in shown]
    hovers = [_save_hover(save) for _, save in shown]
    return {
        "name": "Saves" if len(shown) == len(saves) else f"Saves ({len(shown)} of {len(saves):,})",
        **_dots(times, [save.step for _, save in shown], hovers),
        "marker": {"color": CAUSES["saves"].colour, "size": 7 if len(shown) < _MOST_SAVES / 2 else 4},
    }


def _save_hover(save: Saved) -> str:
    """Describe a save. A script does not say how long its saves take."""
    return _hover(f"Saved step {save.step:,}", f"took {duration(save.seconds)}" if save.seconds else "")


def _events(report: RunReport, ends: Mapping[int, float], most: int) -> Iterator[Trace]:
    failures = _evenly_chosen(report.failures, most)
    yield {
        "name": "Failures",
        **_dots(
            # Use the attempt's end, since the next job may have recorded the failure after its wait in the queue.
            [ends.get(failure.attempt or 0, failure.time) for failure in failures],
            [failure.step if report.metrics.step else 0 for failure in failures],
            [_event_hover(failure, report) for failure in failures],
        ),
        "marker": {"color": CAUSES["failures"].colour, "size": 10, "symbol": "x"},
        # Without steps, there is no progress to mark, so the failures go among the events.
        "yaxis": "y" if report.metrics.step else "y2",
    }
    others = _evenly_chosen([event for event in report.notable_events if not is_fault(event)], most)
    yield {
        **_dots([event.time for event in others], [0] * len(others), [_event_hover(event, report) for event in others]),
        "marker": {"color": _JOB, "size": 7, "symbol": "diamond"},
        "yaxis": "y2",
        "showlegend": False,
    }


def _dots(times: Sequence[float], heights: Sequence[float], texts: Sequence[str]) -> Trace:
    x = list(map(timestamp_milliseconds, times))
    return {"x": x, "y": heights, "mode": "markers", "hovertext": texts, "hoverinfo": "text", "cliponaxis": False}


def _bars(lane: str, bars: Sequence[_Bar], fill: str, ink: str | None = None) -> Trace:
    hovers = [_hover(bar.about, f"{duration(bar.end - bar.start)} from {timestamp(bar.start)}") for bar in bars]
    trace = {
        "type": "bar",
        "orientation": "h",
        "yaxis": "y2",
        "base": [timestamp_milliseconds(bar.start) for bar in bars],
        "x": [round(1000 * max(0, bar.end - bar.start)) for bar in bars],
        "y": [_LANES.index(lane)] * len(bars),
        "width": 0.76,
        "marker": {"color": fill, "line": {"color": "#ffffff", "width": 1 if ink and len(bars) < 150 else 0}},
        "hovertext": hovers,
        "hoverinfo": "text",
        "showlegend": False,
    }
    if ink:
        trace |= {"text": [as_text(bar.label) for bar in bars], "textfont": {"color": ink, "size": 10}}
        trace |= {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0}
    return trace


def _job_bar(job: JobPeriod, report: RunReport) -> _Bar:
    about = f"Job {job.id} on {job.nodes or 'unknown nodes'}" if job.id else "A local job"
    about += "" if job.has_recorded_end else ", up to its last sign of life"
    return _Bar(job.start, _job_end(job, report), str(job.id or "local"), about)


def _attempt_bar(attempt: AttemptPeriod, end: float) -> _Bar:
    steps, launch = attempt.steps, attempt.state.last(Launched)
    nodes = launch.nodes if launch else []
    did = f"steps {steps.first_step:,} to {steps.last_step:,}" if steps.count else "no step recorded"
    about = f"Attempt {attempt.number}{f' on {short_list(nodes)}' if nodes else ''}: {did}"
    about += f", {count(steps.repeated, 'step')} in vain" if steps.repeated else ""
    return _Bar(attempt.start, end, str(attempt.number), about)


def _event_hover(event: Event, report: RunReport) -> str:
    return _hover(f"{event_title(event).capitalize()}, {timestamp(event.time)}", event_text(event, report.masker))


def _hover(*paragraphs: str) -> str:
    return "<br>".join(
        as_text(line) for text in paragraphs for line in textwrap.wrap(text, _HOVER_COLUMNS, max_lines=4)
    )


def _evenly_chosen(items: Sequence[_Item], most: int) -> Sequence[_Item]:
    """Return at most `most` evenly spaced items, including the last item."""
    return items[:: -max(1, math.ceil(len(items) / most))][::-1]
