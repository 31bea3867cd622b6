"""`staffel report`."""

import os
from pathlib import Path
from typing import Any

import click

from staffel.bundled.extras import ensure_extra
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.errors import InputError
from staffel.report.html.content import RunReport, read_report
from staffel.report.html.wording import duration, percent
from staffel.run.directory import Run
from staffel.run.registry import find_run
from staffel.spec.notation import format_bytes
from staffel.system import atomic
from staffel.system.permissions import Readers

# How a report's title ends, and how far into the file that may be.
_SIGNATURE, _HEAD_BYTES = " · Staffel report</title>".encode(), 1 << 16


@click.command(cls=Command)
@click.argument("targets", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--output", "-o", metavar="FILE", type=Path, default="report.html", show_default=True, help="The file to write."
)
@click.option("--overwrite", is_flag=True, help="Replace a file that is not an earlier report.")
@json_option
def report(targets: tuple[str, ...], output: Path, overwrite: bool, as_json: bool) -> None:
    """Write one HTML file that opens offline: curves, a timeline, where the time went. Several runs overlay."""
    runs = list(dict.fromkeys(map(find_run, targets)))
    if output.is_dir():
        raise InputError(f"--output {output} is a directory. Name a file, such as {output / 'report.html'}.")
    if not output.parent.is_dir():
        raise InputError(f"--output {output}: there is no directory {output.parent}. Make it, or name another.")
    if not overwrite and _is_foreign(output):
        raise InputError(
            f"{output} exists, and is not a report of Staffel's. Name another --output, or add --overwrite."
        )
    if not ensure_extra("plot", module="plotly"):
        raise InputError("The report needs plotly. Install Staffel with its `plot` extra.")
    from staffel.report.html.page import render

    reports = list(map(read_report, runs))
    # A path may hold bytes that are no UTF-8.
    size = _write(render(reports).encode(errors="replace"), output, runs)
    for run_report in reports:
        say(_summary(run_report))
    say(f"Wrote {output} ({format_bytes(size)}).")
    if as_json:
        print_json({"output": str(output.resolve()), "bytes": size, "runs": list(map(_as_json, reports))})


def _summary(run_report: RunReport) -> str:
    where = f"{run_report.status.state} at step {run_report.step:,}"
    wall, share = duration(run_report.goodput.wall_seconds), percent(run_report.goodput.share("training"))
    return f"{run_report.spec.name}: {where}; {share} of {wall} spent training"


def _is_foreign(output: Path) -> bool:
    """Whether writing there would destroy something other than an earlier report."""
    if not output.is_file():
        return False
    with output.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return bool(head) and not (head.lstrip().startswith(b"<!doctype html>") and _SIGNATURE in head)


def _write(page: bytes, output: Path, runs: list[Run]) -> int:
    """Write the page and return its size. Only those who may read all runs, and a replaced file, may read it."""
    if output.exists() and not output.is_file():
        # A pipe or a device.
        return output.write_bytes(page)
    path = Path(os.path.realpath(output))
    sources = [source for run in runs for source in (run.events.path, run.metrics.path, run.path / "spec.json")]
    readers = Readers.allowed_by([source for source in (*sources, path) if source.exists()], path.parent)
    with atomic.writing(path, readers) as file:
        return file.write(page)


def _as_json(run_report: RunReport) -> dict[str, Any]:
    goodput = run_report.goodput
    return {
        "name": run_report.spec.name,
        "run_dir": str(run_report.run.path),
        "state": run_report.status.state,
        "step": run_report.step,
        "start": goodput.start,
        "wall_seconds": round(goodput.wall_seconds, 3),
        "training_share": round(goodput.share("training"), 4),
        "seconds": {cause: round(value, 3) for cause, value in goodput.seconds.items() if cause != "idle_spares"},
        "gpu_hours": {cause: round(value, 6) for cause, value in goodput.gpu_hours.items()},
    }
