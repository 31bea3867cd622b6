"""`staffel report`."""

from pathlib import Path
from typing import Any

import click

from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.report.html.content import RunReport
from staffel.report.html.file import write_report
from staffel.report.html.wording import duration, percent
from staffel.run.registry import find_run
from staffel.spec.notation import format_bytes


@click.command(cls=Command)
@click.argument("targets", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--output", "-o", metavar="FILE", type=Path, default="report.html", show_default=True, help="The file to write."
)
@click.option("--overwrite", is_flag=True, help="Replace a file that is not an earlier report.")
@json_option
def report(targets: tuple[str, ...], output: Path, overwrite: bool, as_json: bool) -> None:
    """Write one HTML file that opens offline: curves, a timeline, where the time went. Several runs overlay."""
    reports, size = write_report(list(dict.fromkeys(map(find_run, targets))), output, overwrite=overwrite)
    for run_report in reports:
        say(_summary(run_report))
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
    }
