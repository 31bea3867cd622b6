"""The `staffel export` command."""

import math
import os
import signal
import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click

from staffel.cli.display.output import Command, json_option, print_json, say, warn
from staffel.cli.display.progress_bar import byte_progress
from staffel.convert.checkpoint.arrays import DTYPES
from staffel.convert.export import SHARD_BYTES, ExportRequest, checkpoint_at, writing_submission
from staffel.convert.export import export as export_here
from staffel.convert.export_target import check_target
from staffel.errors import InputError, StaffelError
from staffel.models.families.registry import export_family
from staffel.run import registry, sharing
from staffel.run.directory import Run
from staffel.spec.notation import format_bytes
from staffel.supervise.tasks.exports import pending_exports, run_export
from staffel.workloads.megatron.export_setup import export_in_job, prepare_lora_export, tokenizer_for_export


@click.command(cls=Command)
@click.argument("name", metavar="RUN")
@click.argument("target", required=False)
@click.option("--step", type=click.IntRange(0), help="Which checkpoint. Unset: the newest.")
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
def export(name: str, target: str | None, pending: bool, as_json: bool, **options: Any) -> None:
    """Write a checkpoint as a Hugging Face model directory, or as a PEFT adapter."""
    if pending == bool(target) or (pending and options["step"] is not None):
        raise InputError("Name either a TARGET, or --pending without a --step.")
    if options["tokenizer"] and options["no_tokenizer"]:
        raise InputError("--tokenizer and --no-tokenizer contradict each other.")
    if math.isnan(options["shard_gb"]):
        raise InputError("--shard-gb takes a number, such as 5.")
    run = registry.find_run(name)
    # Turn these signals into SystemExit, so that the draft and the hold on the checkpoint are removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    result = (
        _export_checkpoint(run, Path(os.path.realpath(target)), options) if target else _export_pending(run, options)
    )
    if as_json:
        print_json({"run_dir": str(run.path), **result})


def _export_checkpoint(run: Run, target: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Export one checkpoint, and return the receipt with the target."""
    checkpoint = checkpoint_at(run, options["step"])
    submission = writing_submission(run, checkpoint)
    export_family(submission.spec())
    check_target(target, overwrite=options["overwrite"])
    choices = (options["dtype"], int(options["shard_gb"] * 1e9), options["overwrite"], options["adapter"])
    request = ExportRequest(run, checkpoint.step, target, *choices)
    with byte_progress("fetching") as report:
        prepare_lora_export(request, checkpoint, submission.spec(), warn, report)
    tokenizer = {} if options["no_tokenizer"] else tokenizer_for_export(submission, options["tokenizer"], warn)
    if options["slurm"]:
        receipt = export_in_job(request, (run.last_submission() or submission).spec(), tokenizer, say)
    else:
        with byte_progress("exporting") as report:
            receipt = export_here(request, tokenizer, report)
    kind = {"adapter": "a PEFT adapter for ", "merged": "merged into "}.get(receipt.get("lora") or "", "")
    kind += f"{receipt['architecture']}, {format_bytes(receipt['bytes'])} in {receipt['dtype']}"
    say(f"Exported step {checkpoint.step:,} of {receipt['name']} to {target}: {kind}.")
    return {"target": str(target), **receipt}


def _export_pending(run: Run, options: dict[str, Any]) -> dict[str, Any]:
    """Do the exports and `after_export` commands that the run's jobs have left undone."""

    def convert(step: int, target: Path) -> bool:
        exports.append(_export_checkpoint(run, target, options | {"step": step, "overwrite": True}))
        return True

    exports: list[dict[str, Any]] = []
    pending = pending_exports(submission) if (submission := run.last_submission()) else []
    with redirect_stdout(sys.stderr), sharing.writing_to(run) if pending else nullcontext():
        failed = [due.step for due in pending if not run_export(due, partial(convert, due.step, due.target))]
    if failed:
        raise StaffelError(f"checkpoint.after_export failed for step {', '.join(map(str, failed))}.")
    if not exports:
        say("No export is pending.")
    return {"exports": exports}
