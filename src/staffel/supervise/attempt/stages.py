"""One attempt: check the nodes, stage the data, launch the ranks, and say what came of it."""

from contextlib import suppress

from staffel.errors import StorageError
from staffel.run import software
from staffel.run.checkpoints import committed
from staffel.run.directory import Attempt
from staffel.run.journal import tail
from staffel.spec.changes import spec_changes
from staffel.spec.schema.keys import OnChange
from staffel.supervise.attempt import health_checks
from staffel.supervise.attempt.data_staging import supply
from staffel.supervise.attempt.launch import Launch
from staffel.supervise.diagnosis.rank_reports import judge_silence
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.supervise.job import end_reason
from staffel.supervise.job.allocation import Allocation
from staffel.supervise.job.outcome import Outcome

_LEAST_CHECK_SECONDS = 30


def run_attempt(attempt: Attempt, job: Allocation) -> Outcome | Verdict:
    verdict = (
        _check_checkpoint(attempt, job) or _check_nodes(attempt, job) or supply(attempt, job) or _train(attempt, job)
    )
    # The trainer's own word counts, and exit statuses do not: a finished run may fail in its teardown, and
    # Slurm 22.05's srun exits with 0 when it could not even start the ranks.
    said = {event["event"]: event for event in attempt.events()}
    if "finished" in said and attempt.submission.is_check:
        return _rehearse(attempt, job, said["initialised"]["kernels"])
    if "finished" in said or "stopped" in said:
        return Outcome("finished" if "finished" in said else "stopped")
    if "rollback" in said:
        return Verdict("numerics", said["rollback"]["detail"])
    if job.fleet.is_told_to_end():
        return end_reason.PREEMPTED
    if "yielded" in said:
        return end_reason.YIELDED
    if "paused" in said:
        return Verdict("unknown", "A rank was sent TERM.") if said["paused"]["by_signal"] else end_reason.TIME_LIMIT
    return verdict or Verdict("unknown", "The ranks ended without training.")


def _check_checkpoint(attempt: Attempt, job: Allocation) -> Verdict | None:
    """Refuse a checkpoint that this spec does not describe. A job that `submit` could not see may have saved one."""
    # A purge may have taken the spec that saved it.
    with suppress(OSError, StorageError):
        if not (checkpoint := committed.newest(attempt.run)):
            return None
        theirs = attempt.run.submission(checkpoint.manifest.submission).spec()
        if fixed := [change for change in spec_changes(theirs, job.spec) if change.rule == OnChange.FIXED]:
            detail = f"Step {checkpoint.step} was saved with another spec: {fixed[0]}. Start a new run for this one."
            return Verdict("config", detail, "no")
    return None


def _train(attempt: Attempt, job: Allocation) -> Verdict | None:
    software.note_image(attempt, job.spec.container.image)
    return Launch(attempt, job, "train").run()


def _rehearse(attempt: Attempt, job: Allocation, kernels: str) -> Outcome:
    """The rest of `staffel check`. Each part gets new processes, as a real resume does."""
    for task in ("replay", "compare_kernels") if kernels != "torch" else ("replay",):
        if verdict := Launch(attempt, job, task).run():
            attempt.record("rehearsal_failed", task=task, detail=verdict.detail)
    return Outcome("finished")


def _check_nodes(attempt: Attempt, job: Allocation) -> Verdict | None:
    """Spares too. Returns why the attempt cannot start."""
    fleet = job.fleet
    if not fleet.muster():
        said = " ".join(tail(fleet.agents_log(), 2)) if job.spec.on_slurm else ""
        return Verdict("network", f"No node's agent reached the supervisor. {said}".strip())
    nodes, patience = fleet.usable(), max(_LEAST_CHECK_SECONDS, fleet.silence_seconds)
    request = {"checks": health_checks.wanted_checks(attempt, job.spec), "patience_seconds": patience}
    results = fleet.board.ask("check", dict.fromkeys(nodes, request), patience + fleet.silence_seconds)
    silence = judge_silence(silent, len(nodes)) if (silent := [node for node in nodes if node not in results]) else None
    for verdict in filter(None, (silence, health_checks.judge_checks(results))):
        if not verdict.proven or len(set(fleet.usable()) - set(verdict.culprits)) < job.spec.job.nodes:
            return verdict
        attempt.warn(f"{verdict.detail} The job has enough other nodes.")
        job.put_aside(verdict.culprits, verdict.detail)
    for node, detail in health_checks.doubts(results).items():
        job.note_doubt(attempt, node, detail)
    return None
