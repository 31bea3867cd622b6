"""`staffel report`."""

import importlib
import importlib.util
import os
from pathlib import Path
from typing import Any

import click

from staffel.bundled.extras import install_extra
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.errors import InputError
from staffel.report.damage import find_run
from staffel.report.html.content import Story, read_story
from staffel.report.html.wording import duration, percent
from staffel.run.directory import Run
from staffel.spec.notation import format_bytes
from staffel.system import permissions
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
    _ensure_plotly()
    from staffel.report.html.page import render

    stories = list(map(read_story, runs))
    # A path may hold bytes that are no UTF-8.
    size = _write(render(stories).encode(errors="replace"), output, runs)
    for story in stories:
        wall, share = duration(story.ledger.wall_seconds), percent(story.ledger.share("training"))
        say(f"{story.spec.name}: {story.standing.state} at step {story.step:,}; {share} of {wall} spent training")
    say(f"Wrote {output} ({format_bytes(size)}).")
    if as_json:
        print_json({"output": str(output.resolve()), "bytes": size, "runs": list(map(_facts, stories))})


def _is_foreign(output: Path) -> bool:
    """Whether writing there would destroy something other than an earlier report."""
    if not output.is_file():
        return False
    with output.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return bool(head) and not (head.lstrip().startswith(b"<!doctype html>") and _SIGNATURE in head)


def _write(page: bytes, output: Path, runs: list[Run]) -> int:
    """Write the page for those who may read all the runs. It is no more open than a file that it replaces."""
    if output.exists() and not output.is_file():
        # A pipe or a device.
        return output.write_bytes(page)
    path = Path(os.path.realpath(output))
    sources = [each for run in runs for each in (run.events.path, run.metrics.path, run.path / "spec.json")]
    readers = Readers.of([each for each in (*sources, path) if each.exists()], path.parent)
    with permissions.replacing(path, readers) as file:
        return file.write(page)


def _ensure_plotly() -> None:
    if importlib.util.find_spec("plotly"):
        return
    if not install_extra("plot"):
        raise InputError("The report needs plotly. Install Staffel with its `plot` extra.")
    importlib.invalidate_caches()


def _facts(story: Story) -> dict[str, Any]:
    ledger = story.ledger
    return {
        "name": story.spec.name,
        "run_dir": str(story.run.path),
        "state": story.standing.state,
        "step": story.step,
        "start": ledger.start,
        "wall_seconds": round(ledger.wall_seconds, 3),
        "training_share": round(ledger.share("training"), 4),
        "seconds": {cause: round(each, 3) for cause, each in ledger.seconds.items() if cause != "idle_spares"},
        "gpu_hours": {cause: round(each, 6) for cause, each in ledger.gpu_hours.items()},
    }
