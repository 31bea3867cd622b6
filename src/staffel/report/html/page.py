"""Puts the report together: one HTML file that holds its own scripts, and may load nothing else."""

import base64
import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from staffel.report.html import charts, tables, wording
from staffel.report.html.content import Story
from staffel.report.html.timeline import timeline

_ASSETS = Path(__file__).with_name("assets")
# Shared among the runs, so that their number does not decide the file's size.
_MARKS, _EVENT_ROWS = 600, 600


def render(stories: Sequence[Story]) -> str:
    labels = _labels(stories)
    curves, missing = charts.curve_charts(stories, labels)
    runs = [
        _run(story, index, label, len(stories))
        for index, (story, label) in enumerate(zip(stories, labels, strict=True))
    ]
    scripts = [get_plotlyjs(), (_ASSETS / "report.js").read_text(encoding="utf-8")]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates.get_template("report.html.j2").render(
        runs=runs,
        curves=curves,
        missing=missing,
        is_thinned=any(story.digest.curves["loss"].is_thinned for story in stories),
        blend=charts.BLEND,
        titles=max((run["headline"] for run in runs), key=len),
        differences=_differences([run["spec"] for run in runs]),
        figures={"curves": curves, "timelines": [run["timeline"] for run in runs]},
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        written=wording.clock(time.time()),
        zone=wording.zone(),
    )


def _run(story: Story, index: int, label: str, runs: int) -> dict[str, Any]:
    spec, ledger, rows = story.spec, story.ledger, max(10, _EVENT_ROWS // runs)
    gpus = f"{spec.ranks:,} \N{MULTIPLICATION SIGN} {spec.site.node.gpu_model}" if spec.site.node.gpu_model else None
    origins = [f"from step {it.get('step')} of {it.get('parent')}" for it in story.named("branched")[:1]]
    return {
        "label": label,
        "colour": charts.colour(index),
        "state": story.standing.state,
        "detail": story.censor.text(story.standing.detail or ""),
        "facts": [spec.site.name, gpus or wording.count(spec.ranks, tables.unit(story)), *origins],
        "path": str(story.run.path),
        "hours_title": tables.hours_title(story),
        "headline": tables.headline(story),
        "timeline": timeline(story, max(10, _MARKS // runs)),
        "period": f"{wording.clock(ledger.start)} to {wording.clock(ledger.end)}",
        "time_rows": list(tables.time_rows(story)),
        "totals": (wording.duration(ledger.wall_seconds), wording.amount(ledger.total_gpu_hours)),
        "nodes": tables.node_rows(story)[:rows],
        "events": tables.event_rows(story, rows),
        "event_count": len(story.notable),
        "submissions": list(tables.submission_rows(story)),
        "software": list(tables.software_rows(story)),
        "spec": tables.spec_values(story),
    }


def _labels(stories: Sequence[Story]) -> list[str]:
    """Runs of one name are told apart by their directories."""
    names = Counter(story.spec.name for story in stories)
    places = Counter((story.spec.name, story.run.path.name) for story in stories)

    def label(name: str, path: Path) -> str:
        return name if names[name] == 1 else f"{name} ({path.name if places[name, path.name] == 1 else path})"

    return [label(story.spec.name, story.run.path) for story in stories]


def _differences(specs: Sequence[dict[str, str]]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for spec in specs for key in spec if key not in ("name", "run_dir"))
    values = {key: [spec.get(key, "unset") for spec in specs] for key in keys}
    return {key: each for key, each in values.items() if len(set(each)) > 1}
