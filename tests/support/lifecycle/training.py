"""Stand-ins for a job's nodes and ranks. A checkpoint holds one small file that says what was trained."""

import dataclasses
import json
import os
import types
from contextlib import suppress
from pathlib import Path
from unittest import mock

from staffel.data.corpus.sample_order import DataPosition
from staffel.errors import StaffelError
from staffel.run import events
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.manifest import Manifest, describe
from staffel.run.checkpoints.retention import Retention, RetentionRules, is_permanent
from staffel.run.checkpoints.save_requests import open_requests
from staffel.run.directory import Submission
from staffel.submit import frozen_code
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.supervise.job import end_reason, supervisor
from staffel.supervise.job.outcome import Outcome
from staffel.supervise.job.slurm_poller import SlurmPoller
from staffel.supervise.live_change import fallback
from staffel.supervise.tasks.checkpoint_task import CheckpointTask
from staffel.system.walk import remove_trees
from support.lifecycle.actors import note, pause

WEIGHTS = "weights.json"


def install():
    """Patch what every forked process inherits. No job runs the frozen code, so one file stands for it."""
    facts = frozen_code._installed_source()
    frozen_code._files = lambda package: [path for path in [package / "run/identity.py"] if path.exists()]
    frozen_code._installed_source = lambda: facts | {"digest": frozen_code._digest(frozen_code._PACKAGE)}
    os.fsync = lambda _: None
    supervisor.run_attempt, supervisor.Allocation, supervisor.run_nested = _attempt, _allocation, _host
    supervisor._RESERVED_BYTES = 1
    # Their threads would move out of turn. `_attempt` does the poller's work, and the tasks' comes at the end.
    SlurmPoller.start = lambda _: None
    start = CheckpointTask.start
    CheckpointTask.start = lambda task: start(task) if task._is_stopping.is_set() else None


def run_job(script):
    if not script.with_name("code").is_dir():
        return 2
    return supervisor.supervise(Submission.of_this_job(script.parent), [], os.environ)


def _allocation(_submission, _command, _deadline, poller):
    pool = mock.Mock(silence_seconds=0, size=1, usable=lambda: ["n1"], is_told_to_end=lambda: False)
    return types.SimpleNamespace(
        node_pool=pool, close=mock.Mock(), start_seconds=0, retire_nodes=mock.Mock(), poller=poller
    )


def _host(own, guest, job_id, environment):
    own.record(events.Superseded(job_id=job_id, by=guest.number))
    status = supervisor.supervise(guest, [], environment)
    return supervisor.supervise(own, [], environment) if guest.is_withdrawn else status


def _attempt(attempt, allocation):
    attempt.record(events.Launched(task="train", nodes=["n1"]))
    pause()
    try:
        return _train(attempt, allocation.poller)
    except StaffelError as error:
        return Verdict(error.cause, str(error), error.retry)
    except OSError as error:
        return Verdict("storage", str(error))


def _train(attempt, poller):
    run, spec = attempt.run, attempt.submission.spec()
    attempt.check_lease()
    choice = committed.choose_for_resume(run)
    for path in choice.damaged:
        committed.set_aside(run, path)
    described = {"seed": spec.train.seed, "data": [each.path for each in spec.data.sets]}
    read = sorted(Path(it["file"]["prefix"]).name for each in attempt.submission.read("data") for it in each["shards"])
    found = json.loads((choice.checkpoint.path / WEIGHTS).read_text()) if choice.checkpoint else None
    step = choice.checkpoint.step if choice.checkpoint else 0
    lineage = found["lineage"] if found else os.urandom(4).hex()
    note(kind="start", path=run.path, described=described, read=read, found=found, lineage=lineage)
    began = events.Resumed if found else events.Initialised
    attempt.record(began(step=step, kernels="torch", device="cpu", read_bytes=0, seconds=0))
    ending = None
    while step < spec.train.steps and not ending:
        pause()
        attempt.check_lease()
        step += 1
        note(kind="write", path=run.path)
        line = {"step": step, "attempt": attempt.number, "loss": 1.0, "tokens": step, "step_seconds": 1, "time": 1}
        run.metrics.append(line)
        requests = [request for request in open_requests(run) if request.step <= step]
        ending = "stopped" if run.stop_file.exists() else "yielded" if attempt.yield_file.exists() else None
        if ending or requests or step % spec.checkpoint.every_steps == 0 or step == spec.train.steps:
            _save(attempt, step, described | {"lineage": lineage}, requests)
        with suppress(StaffelError, OSError):
            fallback.confirm(attempt.submission)
            if not poller._has_queued:
                poller._queue_successor()
    ending = "finished" if step >= spec.train.steps else ending
    kinds = {"finished": events.Finished, "stopped": events.Stopped, "yielded": events.Yielded}
    attempt.record(kinds[ending](step=step))
    if ending == "finished":
        note(
            kind="end",
            path=run.path,
            last=[it.read_text() for it in committed.checkpoint_path(run, step).glob(WEIGHTS)],
        )
    return end_reason.YIELDED if ending == "yielded" else Outcome(ending)


def _save(attempt, step, weights, requests):
    spec, draft = attempt.submission.spec(), committed.draft_path(attempt, step)
    for directory in (draft.parent, draft):
        directory.mkdir(exist_ok=True)
    (draft / WEIGHTS).write_text(json.dumps(weights | {"serial": os.urandom(4).hex()}))
    files, marked = {WEIGHTS: describe(draft / WEIGHTS)}, any(request.keep for request in requests)
    permanent = marked or is_permanent(spec, step)
    position = dataclasses.asdict(DataPosition(step * spec.train.global_batch))
    number, tokens = attempt.submission.number, step * spec.tokens_per_step
    manifest = Manifest(step, permanent, number, tokens, position, [], {}, files, attempt.number, marked=marked)
    pause()
    committed.commit(attempt, manifest)
    note(kind="save", path=attempt.run.path)
    attempt.record(events.Saved(step=step, permanent=permanent, bytes=1))
    with attempt.run.rank_log(attempt.number, 0).open("a") as log:
        log.write(f"saved step {step}\n")
    for request in requests:
        request.close(attempt.run)
    remove_trees(Retention(attempt.run, RetentionRules.of(spec)).retire(attempt, has_archive=False))
