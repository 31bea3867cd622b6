"""A run against the clock, as plotly.js takes it: its progress above, and its jobs, attempts and time below."""

import heapq
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from staffel.report.html.charts import Trace, as_text
from staffel.report.html.content import Story, is_failure
from staffel.report.html.wording import CAUSES, clock, count, duration, event_text, event_title, moment
from staffel.report.job_history import Attempt, Job
from staffel.supervise.diagnosis.verdict import named
from staffel.supervise.job.history import Event

_Item = TypeVar("_Item")
_LANES = ("Events", "Time", "Attempts", "Jobs")
_INK, _JOB, _ATTEMPT = "#39424e", "#56657a", "#d5dce6"
_HOVER_COLUMNS = 70
_MOST_SAVES = 150


@dataclass(frozen=True)
class _Bar:
    start: float
    end: float
    label: str
    about: str


def timeline(story: Story, most: int) -> dict[str, Any]:
    """Of each kind of mark there are at `most` so many: the longest bars, and an even choice of the points."""
    ledger, jobs = story.ledger, story.chronicle.jobs
    attempts, ends = _spread(story.chronicle.attempts, most), _ends(story)
    spans = heapq.nlargest(3 * most, ledger.spans, key=lambda span: span.end - span.start)
    data = [
        _progress(attempts, most),
        _saves(story, most),
        *_events(story, ends, most),
        _bars("Jobs", [_job_bar(job, story) for job in _spread(jobs, most)], _JOB, "#ffffff"),
        _bars("Attempts", [_attempt_bar(it, ends[it.number]) for it in attempts], _ATTEMPT, _INK),
    ]
    for name, cause in CAUSES.items():
        bars = [_Bar(span.start, span.end, "", cause.title) for span in spans if span.cause == name]
        data.append(_bars("Time", bars, cause.colour))
    margin = max(0.5, ledger.wall_seconds / 100)
    has_steps = bool(data[0]["x"])
    lanes = {"tickvals": list(range(len(_LANES))), "ticktext": _LANES, "range": [-0.5, len(_LANES) - 0.5]}
    layout = {
        "xaxis": {
            "type": "date",
            "anchor": "y2",
            "range": [moment(ledger.start - margin), moment(ledger.end + margin)],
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
    is_partial = len(spans) < len(ledger.spans) or max(len(story.chronicle.attempts), len(story.failures)) > most
    return {"data": [trace for trace in data if trace["x"]], "layout": layout, "is_partial": is_partial}


def _ends(story: Story) -> dict[int, float]:
    """By attempt. A job's last one lasts as long as the job, unless it was seen to fail."""
    ends = {attempt.number: attempt.end for attempt in story.chronicle.attempts}
    for job in story.chronicle.jobs:
        ends |= {last.number: _job_end(job, story) for last in job.attempts[-1:] if not last.named("setback")}
    return ends


def _job_end(job: Job, story: Story) -> float:
    is_live = story.standing.state == "running" and job is story.chronicle.jobs[-1] and not job.has_let_go
    return story.ledger.end if is_live else job.end


def _progress(attempts: Sequence[Attempt], most: int) -> Trace:
    times: list[str | None] = []
    steps: list[int | None] = []
    for each in (attempt.steps for attempt in attempts if attempt.steps.count):
        saved = _spread(sorted(each.times_of_saved.items()), max(1, most // len(attempts)))
        points = dict([(each.first_step, each.first_time), *saved, (each.last_step, each.last_time)])
        times += [*map(moment, points.values()), None]
        steps += [*points, None]
    line = {"color": CAUSES["training"].colour, "width": 2.5}
    return {"name": "Progress", "x": times, "y": steps, "mode": "lines", "line": line, "hoverinfo": "skip"}


def _saves(story: Story, most: int) -> Trace:
    """Each stands where its step ended, and not where it was committed."""
    saves = [(attempt.steps, save) for attempt in story.chronicle.attempts for save in attempt.named("saved")]
    shown = _spread(saves, min(most, _MOST_SAVES))
    times = [steps.times_of_saved.get(save["step"]) or save["time"] for steps, save in shown]
    return {
        "name": "Saves" if len(shown) == len(saves) else f"Saves ({len(shown)} of {len(saves):,})",
        **_dots(times, [save["step"] for _, save in shown], [_about_save(save) for _, save in shown]),
        "marker": {"color": CAUSES["saves"].colour, "size": 7 if len(shown) < _MOST_SAVES / 2 else 4},
    }


def _events(story: Story, ends: Mapping[int, float], most: int) -> Iterator[Trace]:
    failures = _spread(story.failures, most)
    yield {
        "name": "Failures",
        **_dots(
            # The next job may have recorded it, after its wait in the queue.
            [ends.get(it.get("attempt") or 0, it["time"]) for it in failures],
            [it.get("step") or 0 for it in failures],
            [_about(it, story) for it in failures],
        ),
        "marker": {"color": CAUSES["failures"].colour, "size": 10, "symbol": "x"},
    }
    others = _spread([event for event in story.notable if not is_failure(event)], most)
    yield {
        **_dots([it["time"] for it in others], [0] * len(others), [_about(it, story) for it in others]),
        "marker": {"color": _JOB, "size": 7, "symbol": "diamond"},
        "yaxis": "y2",
        "showlegend": False,
    }


def _dots(times: Sequence[float], heights: Sequence[float], texts: Sequence[str]) -> Trace:
    x = list(map(moment, times))
    return {"x": x, "y": heights, "mode": "markers", "hovertext": texts, "hoverinfo": "text", "cliponaxis": False}


def _bars(lane: str, bars: Sequence[_Bar], fill: str, ink: str | None = None) -> Trace:
    return {
        "type": "bar",
        "orientation": "h",
        "yaxis": "y2",
        "base": [moment(bar.start) for bar in bars],
        "x": [round(1000 * max(0, bar.end - bar.start)) for bar in bars],
        "y": [_LANES.index(lane)] * len(bars),
        "width": 0.76,
        "marker": {"color": fill, "line": {"color": "#ffffff", "width": 1 if ink and len(bars) < 150 else 0}},
        "hovertext": [_hover(bar.about, f"{duration(bar.end - bar.start)} from {clock(bar.start)}") for bar in bars],
        "hoverinfo": "text",
        "showlegend": False,
    } | (_labels(bars, ink) if ink else {})


def _labels(bars: Sequence[_Bar], ink: str) -> Trace:
    text = [as_text(bar.label) for bar in bars]
    font = {"color": ink, "size": 10}
    return {"text": text, "textposition": "inside", "insidetextanchor": "middle", "textangle": 0, "textfont": font}


def _job_bar(job: Job, story: Story) -> _Bar:
    about = f"Job {job.id} on {job.events[0].get('nodes', 'unknown nodes')}" if job.id else "A local job"
    about += "" if job.has_let_go else ", up to its last sign of life"
    return _Bar(job.start, _job_end(job, story), str(job.id or "local"), about)


def _attempt_bar(attempt: Attempt, end: float) -> _Bar:
    steps, nodes = attempt.steps, [node for event in attempt.named("launched")[-1:] for node in event.get("nodes", ())]
    did = f"steps {steps.first_step:,} to {steps.last_step:,}" if steps.count else "no step"
    about = f"Attempt {attempt.number}{f' on {named(nodes)}' if nodes else ''}: {did}"
    about += f", {count(steps.repeated, 'step')} in vain" if steps.repeated else ""
    return _Bar(attempt.start, end, str(attempt.number), about)


def _about_save(save: Event) -> str:
    return _hover(f"Saved step {save['step']:,}", f"took {duration(save.get('seconds', 0))}")


def _about(event: Event, story: Story) -> str:
    return _hover(f"{event_title(event).capitalize()}, {clock(event['time'])}", event_text(event, story.censor))


def _hover(*paragraphs: str) -> str:
    return "<br>".join(
        as_text(line) for text in paragraphs for line in textwrap.wrap(text, _HOVER_COLUMNS, max_lines=4)
    )


def _spread(items: Sequence[_Item], most: int) -> Sequence[_Item]:
    """With the last one among them."""
    return items[:: -max(1, math.ceil(len(items) / most))][::-1]
