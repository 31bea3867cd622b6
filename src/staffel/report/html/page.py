"""Puts the report together: one HTML file that holds its own scripts, and may load nothing else."""

import base64
import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from staffel.report.html import tables, wording
from staffel.report.html.charts import curves
from staffel.report.html.charts.forecast import forecast_chart, ladder_chart
from staffel.report.html.charts.marks import COLOURS, colour
from staffel.report.html.charts.scores import score_charts
from staffel.report.html.charts.timeline import timeline
from staffel.report.html.content import RunReport
from staffel.report.html.forecast import forecast_text
from staffel.report.html.overlay import Overlay
from staffel.report.html.ranking import Ranking
from staffel.run.events import Branched

_ASSETS = Path(__file__).with_name("assets")
# These limits are divided among the runs, so that the file does not grow with their number.
_MARKS, _EVENT_ROWS = 600, 600
_MOST_KEY_COLUMNS, _MOST_PROBLEMS = 6, 5


def render(reports: Sequence[RunReport], overlay: Overlay | None = None) -> str:
    """Return the page of one run, or of several with their overlay.

    With more runs than colours, only the best are drawn at first, and no run gets sections of its own.
    """
    is_crowded, labels = len(reports) > len(COLOURS), [report.spec.name for report in reports]
    if overlay:
        names = {run.run_dir: run.name for run in overlay.comparison.runs}
        ranks = {path: rank for rank, path in enumerate(names)}
        reports = sorted(reports, key=lambda report: ranks[report.run.path]) if is_crowded or overlay.sweep else reports
        labels = [names[report.run.path] for report in reports]
    curve_charts, missing = curves.curve_charts(reports, labels, overlay.comparison if overlay else None)
    scores, uncharted_scores = score_charts(reports, labels)
    runs = [] if is_crowded else [_run(report, at, labels[at], len(reports)) for at, report in enumerate(reports)]
    several = _overlay(overlay, reports) if overlay else None
    fixed = {f"forecast-{at}": run["forecast_chart"] for at, run in enumerate(runs) if run["forecast_chart"]}
    fixed |= several["fixed_charts"] if several else {}
    scripts = [get_plotlyjs(), (_ASSETS / "report.js").read_text(encoding="utf-8")]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates.get_template("report.html.j2").render(
        title=several["title"] if several and (is_crowded or several["path"]) else ", ".join(labels),
        runs=runs,
        overlay=several,
        curves=curve_charts,
        missing=missing,
        scores=scores,
        uncharted_scores=uncharted_scores,
        score_problems=[report.masker.mask_text(text) for report in reports for text in report.scores.problems],
        most_problems=_MOST_PROBLEMS,
        has_averages=any(score.average for report in reports for score in report.scores.entries),
        is_thinned=any(report.metrics.curves["loss"].is_thinned for report in reports),
        blend=curves.BLEND,
        uncharted=sorted({name for report in reports for name in report.metrics.uncharted}),
        has_tokens=any(report.metrics.tokens for report in reports),
        uses_trainer=all(report.spec.uses_trainer for report in reports),
        figures={
            "curves": curve_charts,
            "scores": scores,
            "fixed": {name: {"data": chart["data"], "layout": chart["layout"]} for name, chart in fixed.items()},
            "timelines": [run["timeline"] for run in runs],
        },
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        written=wording.timestamp(time.time()),
        zone=wording.zone(),
    )


def _overlay(overlay: Overlay, reports: Sequence[RunReport]) -> dict[str, Any]:
    comparison, sweep, ladder = overlay.comparison, overlay.sweep, overlay.ladder
    ranking, is_crowded = Ranking(comparison, reports), len(reports) > len(COLOURS)
    indices = {report.run.path: index for index, report in enumerate(reports)}
    section = ranking.sweep_section(sweep) if sweep and not ladder else None
    fixed = {f"sweep-{number}": chart for number, chart in enumerate(section["charts"] if section else ())}
    rows = [
        {"name": run.name, "rank": rank if run.result else "", "index": None, "state": "unreadable"}
        for rank, run in enumerate(comparison.runs, 1)
    ]
    outliers = ranking.outliers()
    for row, run in zip(rows, comparison.runs, strict=True):
        if (index := indices.get(run.run_dir)) is not None:
            state = "diverged" if run.has_diverged else reports[index].status.state
            row |= {
                "index": index,
                "colour": colour(index),
                "is_shown": index < len(COLOURS) and run.run_dir not in outliers,
                "state": state,
            }
    keys = ranking.key_columns(sweep)
    # Few runs have room for a column each in a table of their own, which also has the keys that decide only the speed.
    has_key_columns = is_crowded or len(keys) <= _MOST_KEY_COLUMNS
    return {
        "title": sweep.name if sweep else wording.count(len(rows), "run"),
        "path": str(sweep.path) if sweep else "",
        "facts": tables.totals(reports, [str(row["state"]) for row in rows]),
        "comparison": comparison,
        "notes": [*comparison.notes, *overlay.problems],
        "rows": rows,
        "key_columns": keys if has_key_columns else [],
        "differences": {} if has_key_columns and (sweep or is_crowded) else tables.spec_differences(reports),
        "rank_columns": ranking.rank_columns(),
        "detail_columns": ranking.detail_columns(),
        "unranked": ranking.unranked(),
        "is_crowded": is_crowded,
        "has_outliers": bool(outliers),
        "sweep": section,
        "ladder": ladder,
        "ladder_summary": ladder and forecast_text(ladder),
        "fixed_charts": fixed | ({"ladder": ladder_chart(ladder)} if ladder else {}),
    }


def _size(report: RunReport) -> str:
    """Say on how many GPUs the run trains. For a flexible run, that is the range that it has had."""
    spec, model = report.spec, report.spec.site.node.gpu_model
    ranks = sorted(report.ranks_by_attempt.values()) or [spec.ranks]
    fewest = f"{ranks[0]:,} to " if ranks[0] < ranks[-1] else ""
    return fewest + (
        f"{ranks[-1]:,} \N{MULTIPLICATION SIGN} {model}" if model else wording.count(ranks[-1], report.unit)
    )


def _run(report: RunReport, index: int, label: str, runs: int) -> dict[str, Any]:
    spec, goodput, rows = report.spec, report.goodput, max(10, _EVENT_ROWS // runs)
    origins = [f"from step {branch.step} of {branch.parent}" for branch in report.state.all(Branched)[:1]]
    against = report.forecast
    return {
        "label": label,
        "colour": colour(index),
        "state": report.status.state,
        "detail": report.masker.mask_text(report.status.detail or ""),
        "collapse": report.progress.experts and report.progress.experts.collapse,
        "facts": [spec.site.name, _size(report), *origins],
        "path": str(report.run.path),
        "hours_title": report.hours_title,
        "headline": tables.headline(report),
        "forecast": against,
        "forecast_chart": against and against.forecast and forecast_chart(against.forecast, against.curve),
        "scores": tables.score_rows(report),
        "timeline": timeline(report, max(10, _MARKS // runs)),
        "period": f"{wording.timestamp(goodput.start)} to {wording.timestamp(goodput.end)}",
        "time_rows": list(tables.time_rows(report)),
        "totals": (wording.duration(goodput.wall_seconds), wording.amount(goodput.total_gpu_hours)),
        "sizes": tables.size_columns(report),
        "nodes": tables.node_rows(report)[:rows],
        "events": tables.event_rows(report, rows),
        "event_count": len(report.notable_events),
        "submissions": list(tables.submission_rows(report)),
        "software": list(tables.software_rows(report)),
        "spec": tables.spec_values(report),
    }
