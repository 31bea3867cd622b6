"""The work of `Run` that happens in a child process. Arguments and results are JSON."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from staffel import api
from staffel.run.checkpoints.save_requests import SaveRequest
from staffel.run.directory import Run
from staffel.submit.existing_run import save_request
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.submit.existing_run.stopping import stop_run
from staffel.submit.proposal import Listener


def dry_run(listener: Listener, target: str, overrides: list[str], options: dict[str, Any]) -> dict[str, Any]:
    result = api.dry_run(target, overrides, SubmitOptions(**options))
    for warning in result.warnings:
        listener.warn(warning)
    return result.as_json() | {"summary": result.summary}


def submit(listener: Listener, target: str, overrides: list[str], options: dict[str, Any]) -> str:
    submitted = api.submit(target, overrides, SubmitOptions(**options), listener, is_detached=True)
    return str(submitted.proposal.submission.run.path)


def stop(listener: Listener, run_dir: str) -> None:
    if warning := stop_run(Run.open(Path(run_dir))).warning:
        listener.warn(warning)


def save(listener: Listener, run_dir: str, step: int | None, keep: bool) -> dict[str, Any] | int:
    answer = save_request.save(Run.open(Path(run_dir)).require_submission().claimed(), step, listener, keep=keep)
    return dataclasses.asdict(answer) if isinstance(answer, SaveRequest) else answer


def export(listener: Listener, run_dir: str, target: str, options: dict[str, Any]) -> str:
    from staffel.submit.existing_run.exporting import ExportOptions, export_checkpoint

    path = Path(os.path.realpath(target))
    export_checkpoint(Run.open(Path(run_dir)), path, ExportOptions(**options), listener)
    return str(path)


def evaluate(listener: Listener, run_dir: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    from staffel.submit.existing_run import evaluating

    return evaluating.evaluate(Run.open(Path(run_dir)), evaluating.EvaluateOptions(**options), listener)["scores"]


def generate(listener: Listener, run_dir: str, prompt: str, options: dict[str, Any]) -> str:
    from staffel.experiments import generation

    return generation.generate(Run.open(Path(run_dir)), prompt, generation.GenerateOptions(**options), listener)["text"]


def report(_listener: Listener, run_dir: str, output: str, overwrite: bool) -> str:
    from staffel.report.html.file import write_report

    write_report([Run.open(Path(run_dir))], Path(output), overwrite=overwrite)
    return os.path.realpath(output)
