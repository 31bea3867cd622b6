"""Builds the curves of one run or several."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from staffel.report.comparison.result import ComparedRun, Comparison
from staffel.report.html.charts.marks import COLOURS, INK, Chart, Trace, as_text, colour, rounded
from staffel.report.html.content import RunReport
from staffel.report.html.downsampling import Curve, Numbers

# A run's curves in one chart: each dataset's by its name, and the main one under None.
_Curves = dict[str | None, Curve]
# The number of buckets for all curves together. A bucket is up to three points, of about 30 bytes each.
_BUCKETS = 30_000
_PREFERENCE = 5  # How many times as many buckets a preferred curve gets.
_MOST_MARKERS, _MANY_POINTS = 20, 300
BLEND = "Weighted mean"


@dataclass(frozen=True)
class _Panel:
    field: str
    title: str
    ticks: str = ""  # d3's notation.
    is_from_zero: bool = False
    is_noisy: bool = True
    is_further: bool = False  # Only some runs have this metric, such as a script's or a plug-in's own.


_VALIDATION = _Panel("validation_loss", "Validation loss", is_noisy=False)
_PANELS = (
    _Panel("loss", "Training loss"),
    _VALIDATION,
    _Panel("grad_norm", "Gradient norm"),
    _Panel("lr", "Learning rate", ".2~e", is_from_zero=True, is_noisy=False),
    _Panel("tokens_per_second", "Tokens a second", "~s", is_from_zero=True),
    _Panel("mfu", "MFU", ".0%", is_from_zero=True),
    _Panel("peak_memory_gib", "Peak memory of a rank, GiB", is_from_zero=True, is_noisy=False),
    _Panel("joules_per_token", "GPU energy, joules a token", is_from_zero=True),
)
_EXPERT_PANELS = (
    _Panel("expert_load_max", "Busiest expert's load (1 is even)", is_from_zero=True, is_further=True),
    _Panel("experts_idle", "Experts without a token", is_from_zero=True, is_further=True),
    _Panel("balance_loss", "Balancing loss (1 is even)", is_further=True),
    _Panel("router_z_loss", "Router z-loss", is_further=True),
)
_STEP_TIME = _Panel("step_seconds", "Seconds a step", is_from_zero=True)


def curve_charts(
    reports: Sequence[RunReport], labels: Sequence[str], comparison: Comparison | None
) -> tuple[list[Chart], list[str]]:
    """Return the charts, and the titles of those that Staffel's trainer could have recorded, and no run has."""
    summaries, uses_trainer = [report.metrics for report in reports], [report.spec.uses_trainer for report in reports]
    # A script's speed may be known only in steps.
    panels = [*_PANELS, *(() if all(uses_trainer) else (_STEP_TIME,))]
    panels += _size_panels(reports)
    panels += _EXPERT_PANELS if any(report.progress.experts for report in reports) else ()
    further = {name for metrics in summaries for name in metrics.further_curves}
    further -= {panel.field for panel in panels if panel.is_further}
    panels += [_Panel(name, name, is_further=True) for name in sorted(further)]
    curves = {panel: [_curves(panel, report) for report in reports] for panel in panels}
    titles = {panel: panel.title for panel in panels}
    if comparison:
        common = {run.run_dir: _common_curves(run, comparison) for run in comparison.runs if run.curve}
        if common:
            curves[_VALIDATION] = [common.get(report.run.path, {}) for report in reports]
            titles[_VALIDATION] = f"Validation loss, {comparison.unit}"
        else:
            titles[_VALIDATION] = "Own validation losses, not comparable"
    _thin(curves)
    charts = [
        _chart(panel, number, curves[panel], labels if comparison else None) | {"title": titles[panel]}
        for number, panel in enumerate(panels)
    ]
    missing = [panel.title for panel, chart in zip(_PANELS, charts, strict=False) if not chart["data"]]
    return [chart for chart in charts if chart["data"]], missing if any(uses_trainer) else []


def _size_panels(reports: Sequence[RunReport]) -> list[_Panel]:
    if not (unit := next((report.unit for report in reports if report.is_flexible), None)):
        return []
    return [
        _Panel("nodes", "Nodes that train", is_from_zero=True, is_noisy=False),
        _Panel("tokens_per_rank_second", f"Tokens a second for each {unit}", "~s", is_from_zero=True),
    ]


def _curves(panel: _Panel, report: RunReport) -> _Curves:
    metrics = report.metrics
    datasets: _Curves = {**dict(sorted(metrics.dataset_curves.items()))} if panel == _VALIDATION else {}
    return datasets | {None: (metrics.further_curves if panel.is_further else metrics.curves).get(panel.field, Curve())}


def _common_curves(run: ComparedRun, comparison: Comparison) -> _Curves:
    """Return a run's validation curves on the common datasets and weights."""
    names = sorted(comparison.weights) if comparison.has_common_dataset_losses else []
    curves: _Curves = {name: Curve() for name in (*names, None)}
    for name, curve in curves.items():
        rows = [(at.step, at.tokens, at.value if name is None else at.validation_losses[name]) for at in run.curve]
        curve.add(np.array(rows, float))
    return curves


def _thin(curves: Mapping[_Panel, Sequence[_Curves]]) -> None:
    """Divide the buckets among the curves. The losses get more, and so do the runs that are drawn at first."""
    shares = {
        curve: (_PREFERENCE if panel in _PANELS[:2] and name is None else 1)
        * (_PREFERENCE if run < len(COLOURS) else 1)
        for panel, by_run in curves.items()
        for run, by_name in enumerate(by_run)
        for name, curve in by_name.items()
        if curve.last is not None
    }
    total = sum(shares.values())
    for curve, share in shares.items():
        curve.thin(_BUCKETS * share // total)


def _chart(panel: _Panel, number: int, curves: Sequence[_Curves], labels: Sequence[str] | None) -> Chart:
    """Return a panel's chart. `labels` is None in the report of one run."""
    is_validation = panel == _VALIDATION
    names = sorted({name for by_name in curves for name in by_name if name is not None})
    data: list[Trace] = []
    for index, by_name in enumerate(curves):
        for place, (name, curve) in enumerate(by_name.items()):
            meta = {"run": index} | ({"set": name} if is_validation else {})
            if labels:
                title, shade = labels[index], colour(index)
            elif name is not None or not names:
                title, shade = name or "", colour(place)
            elif names[1:]:
                title, shade = BLEND, INK
            else:
                # With a single dataset, the weighted mean would only repeat its curve.
                continue
            data += _traces(curve, {"name": as_text(title), "meta": meta}, shade, panel.is_noisy)
    has_tokens = all(None not in trace["customdata"] for trace in data)
    return {
        # A user's name for a metric could be the id of another element of the page.
        "id": f"metric-{number}" if panel.is_further else panel.field,
        "data": data,
        "sets": names,
        # Without a fixed axis, the reader chooses. Runs with different batches are level in tokens, not in steps.
        "axis": "tokens" if is_validation and labels and has_tokens else None,
        "layout": {
            "yaxis": {"tickformat": panel.ticks, "rangemode": "tozero" if panel.is_from_zero else "normal"},
            "showlegend": not labels and 0 < len(names) < len(COLOURS),
        },
    }


def _traces(curve: Curve, identity: Trace, shade: str, is_noisy: bool) -> Iterator[Trace]:
    """Yield a curve's traces. A downsampled noisy curve's extremes form a solid band, drawn pale behind its means."""
    if curve.last is None:
        return
    has_band = curve.is_thinned and is_noisy
    mode = "lines+markers" if len(curve.extremes) <= (1 if is_noisy else _MOST_MARKERS) else "lines"
    line = {"color": shade, "width": 1 if is_noisy and len(curve.extremes) > _MANY_POINTS else 1.6, "simplify": False}
    yield identity | _points(curve.extremes) | {"mode": mode, "line": line, "opacity": 0.42 if has_band else 1}
    if has_band:
        yield identity | _points(curve.means) | {"mode": "lines", "line": line | {"width": 1.6}, "hoverinfo": "skip"}


def _points(points: Numbers) -> Trace:
    """Return a trace's coordinates. `customdata` holds the tokens, which the page offers as the other x axis."""
    steps, tokens, values = points.T.tolist()
    return {
        "x": [round(step) for step in steps],
        "customdata": [round(count) if math.isfinite(count) else None for count in tokens],
        "y": rounded(values),
    }
