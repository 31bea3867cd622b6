"""`staffel report`."""

from pathlib import Path
from typing import Any

import click

from staffel.cli.display.output import Command, json_option, print_json, say, warn
from staffel.cli.experiments.ground_options import ground_options
from staffel.report.html.content import RunReport
from staffel.report.html.file import write_report
from staffel.report.html.overlay import find_overlay
from staffel.report.html.tables import size_figures
from staffel.report.html.wording import duration, percent
from staffel.spec.notation import format_bytes

_MOST_LISTED_RUNS = 20


@click.command(cls=Command)
@click.argument("targets", metavar="RUN_OR_DIR...", nargs=-1, required=True)
@click.option(
    "--output", "-o", metavar="FILE", type=Path, default="report.html", show_default=True, help="The file to write."
)
@click.option("--overwrite", is_flag=True, help="Replace a file that is not an earlier report.")
@ground_options
@json_option
def report(targets: tuple[str, ...], output: Path, overwrite: bool, as_json: bool, **ground: Any) -> None:
    """Write one HTML file that opens offline: curves, a timeline, where the time went. Several runs are ranked."""
    runs, overlay = find_overlay(targets, **ground)
    reports, size = write_report(runs, output, overwrite=overwrite, overlay=overlay)
    for run_report in reports if len(reports) <= _MOST_LISTED_RUNS else ():
        say(_summary(run_report))
        if run_report.forecast:
            say(run_report.forecast.summary)
    if left_out := len(runs) - len(reports):
        warn(f"{left_out} of the {len(runs)} runs cannot be read. The report says why.")
    if overlay and not overlay.ladder:
        say(overlay.comparison.verdict)
    say(f"Wrote {output} ({format_bytes(size)}).")
    if as_json:
        print_json({"output": str(output.resolve()), "bytes": size, "runs": list(map(_as_json, reports))})


def _summary(run_report: RunReport) -> str:
    if not run_report.knows_steps:
        return f"{run_report.spec.name}: {run_report.status.state}; {duration(run_report.goodput.wall_seconds)} in all"
    where = f"{run_report.status.state} at step {run_report.progress.step:,}"
    wall, share = duration(run_report.goodput.wall_seconds), percent(run_report.goodput.training_share)
    return f"{run_report.spec.name}: {where}; {share} of {wall} spent training"


def _as_json(run_report: RunReport) -> dict[str, Any]:
    goodput = run_report.goodput
    return {
        "name": run_report.spec.name,
        "run_dir": str(run_report.run.path),
        "state": run_report.status.state,
        "step": run_report.progress.step if run_report.knows_steps else None,
        "start": goodput.start,
        "wall_seconds": round(goodput.wall_seconds, 3),
        "training_share": round(goodput.training_share, 4) if run_report.knows_steps else None,
        "seconds": {cause: round(value, 3) for cause, value in goodput.seconds.items() if cause != "idle_spares"},
        "gpu_hours": {cause: round(value, 6) for cause, value in goodput.gpu_hours.items()},
        "sizes": size_figures(run_report),
        "forecast": run_report.forecast and run_report.forecast.to_json(),
    }
