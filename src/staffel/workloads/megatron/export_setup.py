"""An export as the login node sees it: what can be refused at once, the tokenizer, and the job for `--slurm`."""

import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from staffel.bundled.extras import install_extra
from staffel.cluster.scheduler import slurm
from staffel.cluster.scheduler.side_jobs import queue_side_jobs
from staffel.convert.export import ExportRequest, recorded_tokenizer
from staffel.convert.export_target import read_receipt
from staffel.convert.hugging_face import tokenizer_files
from staffel.convert.hugging_face.hf_config import model_keys, read_config
from staffel.convert.hugging_face.tokenizer_files import Files
from staffel.data.model_files import CONFIG
from staffel.data.provenance import StoredTokenizerIdentity
from staffel.data.tokenizer.files import BYTES
from staffel.errors import InputError, NoAnswerError, StaffelError
from staffel.models.families.registry import export_family
from staffel.run import sharing
from staffel.run.checkpoints import committed, lora_base
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.directory import Run, Submission
from staffel.spec.findings import Findings
from staffel.spec.schema.trainer import Spec
from staffel.storage.copier import ProgressCallback
from staffel.system import permissions
from staffel.system.permissions import Readers
from staffel.workloads.megatron.init_from.parent_checkpoint import regain_base
from staffel.workloads.megatron.init_from.pretrained_model import differing_keys
from staffel.workloads.megatron.tokens.learnt_tokens import learnt_in

Warn = Callable[[str], None]
_LONGEST_PAUSE_SECONDS = 30


def check_exports(spec: Spec, recorded: StoredTokenizerIdentity | None, findings: Findings) -> None:
    """For `submit`, so that `checkpoint.export` does not fail days later."""
    if not spec.checkpoint.export or not findings.is_usable(("model", "megatron")):
        return
    try:
        export_family(spec)
    except InputError as error:
        findings.error("checkpoint.export", f"{error} Set checkpoint.export=false.")
    if not recorded and not spec.data.tokenizer:
        findings.error("checkpoint.export", "an export needs the tokenizer, which is unknown. Set data.tokenizer.")
    if spec.on_slurm and not spec.site.nodes_can_submit:
        advice = "Run `staffel export RUN --pending` on a login node."
        findings.warn("checkpoint.export", f"{spec.site.name}'s jobs cannot queue the exports. {advice}")


def keep_tokenizer(spec: Spec, recorded: StoredTokenizerIdentity | None, warn: Warn) -> None:
    """For `submit`, after the origin is fetched. A copy from an earlier submit does if the tokenizer is gone."""
    kept = tokenizer_files.stored_directory(run := Run(Path(spec.run_dir)))
    if not spec.checkpoint.export:
        return shutil.rmtree(kept, ignore_errors=True)
    try:
        files = _converted(spec, recorded, warn, None)
    except InputError as error:
        if kept.is_dir():
            return None
        reason = str(error).removesuffix(tokenizer_files.NO_TOKENIZER_ADVICE)
        raise InputError(f"checkpoint.export: {reason}Correct data.tokenizer.") from None
    if submission := run.last_submission():
        files = tokenizer_files.adapt_to_frozen_code(submission, files)
    if not kept.is_dir() or tokenizer_files.read_files(kept) != files:
        tokenizer_files.write_files(files, draft := kept.with_name(f"{kept.name}.{os.urandom(4).hex()}"))
        shutil.rmtree(kept, ignore_errors=True)
        draft.rename(kept)


def tokenizer_of(submission: Submission, named: str | None, warn: Warn) -> Files:
    """Return the tokenizer's files for an export. The run's copy does, unless it lacks what the run has learnt."""
    spec, kept = submission.spec(), tokenizer_files.stored_directory(submission.run)
    has_copy = not named and kept.is_dir()
    if has_copy and spec.data.learnt.stop_ids is not None:
        return tokenizer_files.read_files(kept)
    try:
        with permissions.using_own_umask():
            _install_libraries(named or spec.data.tokenizer)
            spec.data.learnt = learnt_in(submission, named)
        return _converted(spec, recorded_tokenizer(submission), warn, named)
    except InputError:
        if not has_copy:
            raise
        return tokenizer_files.read_files(kept)


def _install_libraries(tokenizer: str | None) -> None:
    if tokenizer != BYTES and not importlib.util.find_spec("tokenizers"):
        install_extra("data")
        importlib.invalidate_caches()


def _converted(spec: Spec, recorded: StoredTokenizerIdentity | None, warn: Warn, named: str | None) -> Files:
    # Packages are installed, and Hugging Face's cache is filled.
    with permissions.using_own_umask():
        _install_libraries(named or spec.data.tokenizer)
        return tokenizer_files.convert_run_tokenizer(spec, recorded, warn, named)


def prepare_lora(
    order: ExportRequest, checkpoint: Checkpoint, spec: Spec, warn: Warn, report: ProgressCallback
) -> None:
    """Fetches a lost base again, and says where the export will not compute what the trainer did."""
    origin = order.run.init_from_dir
    if order.adapter is not None and not spec.lora.rank:
        raise InputError(f"{spec.name} has trained all weights, and no adapter. Leave out --adapter and --merged.")
    if not order.wants_adapter():
        if lora_base.size_damage(origin, checkpoint.manifest.base):
            with sharing.writing_to(order.run):
                regain_base(spec, order.run, checkpoint.manifest.base, report)
    elif not lora_base.published_name(origin):
        warn("The adapter names no base, since the run has none from Hugging Face. Load it onto an export of its base.")
    elif (origin / CONFIG).exists() and (keys := differing_keys(spec, model_keys(read_config(str(origin))))):
        warn(f"The run has changed {', '.join(keys)} of its base, which an adapter cannot record. --merged does.")


def export_in_job(order: ExportRequest, spec: Spec, tokenizer: Files, say: Callable[[str], None]) -> dict[str, Any]:
    """Waits for the job, and returns the export's receipt. Its files lie beside the target, and stay if it fails."""
    if not spec.on_slurm:
        raise InputError(f"--slurm needs a cluster, and the run's site is {spec.site.name}. Leave it out.")
    if hidden := next(filter(spec.site.is_login_only, (order.run.path, order.target)), None):
        raise InputError(f"The compute nodes do not see {hidden}. Leave out --slurm, or use another place.")
    folder = order.target.with_name(f".{order.target.name}.job-{os.urandom(4).hex()}")
    permissions.make_directory(folder, Readers.allowed_by([order.run.path], folder))
    tokenizer_files.write_files(tokenizer, folder / "tokenizer")
    command = [sys.executable, "-u", "-m", "staffel.convert", str(order.run.path), str(order.step), str(order.target)]
    command += [f"--tokenizer-files={folder / 'tokenizer'}", f"--shard-bytes={order.shard_bytes}"]
    command += [f"--dtype={order.dtype}"] * bool(order.dtype) + ["--overwrite"] * order.overwrite
    command += ["--adapter" if order.wants_adapter() else "--no-adapter"]
    before = _identity(order.target)
    with committed.holding(order.run, order.step):
        job_id = queue_side_jobs(spec, f"{spec.name}-export", folder, [command])
        say(f"Queued job {job_id}. Ctrl-C leaves it running.")
        _wait_for(job_id)
    if _identity(order.target) == before or not (receipt := read_receipt(order.target)):
        raise StaffelError(f"Job {job_id} has ended without the export. Its log is in {folder}.")
    shutil.rmtree(folder, ignore_errors=True)
    return receipt


def _identity(target: Path) -> int | None:
    """Its parent is listed first, since a network file system remembers that a name was missing."""
    return target.stat().st_ino if target in target.parent.iterdir() else None


def _wait_for(job_id: str) -> None:
    pause_seconds = 0.5
    while True:
        with suppress(NoAnswerError):
            if not slurm.is_in_queue(job_id, os.getuid()):
                return
        time.sleep(pause_seconds := min(pause_seconds * 1.1, _LONGEST_PAUSE_SECONDS))
