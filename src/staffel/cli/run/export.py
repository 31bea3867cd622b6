"""The `staffel export` command."""

import os
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from staffel.cli.display.output import Command, json_option, print_json, say, warn
from staffel.cli.display.progress_bar import byte_progress
from staffel.convert.average import AVERAGE_HELP
from staffel.convert.checkpoint.arrays import DTYPES
from staffel.convert.export import SHARD_BYTES
from staffel.errors import InputError, StaffelError
from staffel.run import registry, sharing
from staffel.run.directory import Run
from staffel.submit.existing_run.exporting import ExportOptions, export_checkpoint
from staffel.submit.proposal import Listener
from staffel.supervise.tasks.exports import pending_exports, run_export

_LISTENER = Listener(say, warn, byte_progress)


@click.command(cls=Command)
@click.argument("name", metavar="RUN")
@click.argument("target", required=False)
@click.option("--step", type=click.IntRange(0), help="Which checkpoint. Unset: the newest.")
@click.option("--average", metavar="STEPS", help=AVERAGE_HELP)
@click.option(
    "--dtype", type=click.Choice(list(DTYPES)), help="The weights' type. Unset: the one they were trained in."
)
@click.option("--adapter/--merged", default=None, help="For LoRA: PEFT files, or a whole model. Unset: lora.export.")
@click.option("--shard-gb", type=click.FloatRange(0, 1e6, True), default=SHARD_BYTES / 1e9, help="Size of a file.")
@click.option("--tokenizer", help="Where the run's tokenizer is, if it has moved or was never named.")
@click.option("--no-tokenizer", is_flag=True, help="Write only the weights and their config.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export at TARGET.")
@click.option("--slurm", is_flag=True, help="Do the work in a job, and wait for it.")
@click.option("--pending", is_flag=True, help="In place of TARGET: what checkpoint.export has not done yet.")
@json_option
def export(name: str, target: str | None, pending: bool, as_json: bool, **flags: Any) -> None:
    """Write a checkpoint as a Hugging Face model directory, or as a PEFT adapter."""
    if pending == bool(target) or (pending and (flags["step"], flags["average"]) != (None, None)):
        raise InputError("Name either a TARGET, or --pending without --step and --average.")
    options = ExportOptions(**flags)
    run = registry.find_run(name)
    if target:
        result = export_checkpoint(run, Path(os.path.realpath(target)), options, _LISTENER)
    else:
        result = _export_pending(run, options)
    if as_json:
        print_json({"run_dir": str(run.path), **result})


def _export_pending(run: Run, options: ExportOptions) -> dict[str, Any]:
    """Do the exports and `after_export` commands that the run's jobs have left undone."""

    def convert(step: int, target: Path) -> bool:
        exports.append(export_checkpoint(run, target, replace(options, step=step, overwrite=True), _LISTENER))
        return True

    run.require_trainer("an export")
    exports: list[dict[str, Any]] = []
    pending = pending_exports(submission) if (submission := run.last_submission()) else []
    with redirect_stdout(sys.stderr), sharing.writing_to(run) if pending else nullcontext():
        failed = [due.step for due in pending if not run_export(due, partial(convert, due.step, due.target))]
    if failed:
        raise StaffelError(f"checkpoint.after_export failed for step {', '.join(map(str, failed))}.")
    if not exports:
        say("No export is pending.")
    return {"exports": exports}
