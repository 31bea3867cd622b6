"""Runs one attempt: checks the checkpoint and the nodes, stages the data, launches the ranks, and says how it ended."""

from staffel.run import software
from staffel.run.directory import Attempt
from staffel.run.events import SelfTestFailed
from staffel.supervise.agents.protocol import RunChecks
from staffel.supervise.attempt import health_checks
from staffel.supervise.attempt.data_staging import stage_data
from staffel.supervise.attempt.launch import Launch
from staffel.supervise.attempt.surplus import give_back_surplus
from staffel.supervise.diagnosis.rank_reports import judge_silence
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.supervise.job.allocation import Allocation
from staffel.supervise.job.job_exits import attempt_result
from staffel.supervise.job.outcome import Outcome

_LEAST_CHECK_SECONDS = 30


def run_attempt(attempt: Attempt, allocation: Allocation) -> Outcome | Verdict:
    """Return the run's outcome, or a verdict if it has not ended. The first stage with a verdict ends the attempt."""
    verdict = (
        _check_checkpoint(allocation)
        or _check_nodes(attempt, allocation)
        or stage_data(attempt, allocation)
        or _train(attempt, allocation)
    )
    ending = allocation.workload.ending(attempt)
    result = attempt_result(ending, verdict, is_preempted=allocation.node_pool.is_told_to_end())
    if result == Outcome("finished"):
        _run_self_test(attempt, allocation)
    return result


def _check_checkpoint(allocation: Allocation) -> Verdict | None:
    """Refuse a checkpoint that this spec does not describe.

    `submit` checks this too, but an older job that it could not see may have saved since.
    """
    mismatch = allocation.workload.checkpoint_mismatch()
    return Verdict("config", f"{mismatch} Start a new run for this one.", "no") if mismatch else None


def _check_nodes(attempt: Attempt, allocation: Allocation) -> Verdict | None:
    """Run the health checks on every allocated node, spares included. Then give back those that are not needed."""
    pool, fewest = allocation.node_pool, allocation.node_pool.counts[0]
    if (usable := len(pool.usable())) < fewest:
        # This happens after falling back from a change that needed fewer nodes, or after ruling out a size.
        return Verdict("hardware", f"The job needs {fewest} usable nodes, and has {usable}.")
    if not pool.connect_agents():
        return Verdict("network", f"No node's agent reached the supervisor. {pool.agents_log_tail()}".strip())
    nodes, timeout = pool.usable(), max(_LEAST_CHECK_SECONDS, pool.silence_seconds)
    request = RunChecks(
        health_checks.wanted_checks(attempt, allocation.spec, allocation.workload.files_to_probe()), timeout
    )
    results = pool.server.request(dict.fromkeys(nodes, request), timeout + pool.silence_seconds)
    silent = [node for node in nodes if node not in results]
    silence = judge_silence(silent, len(nodes)) if silent else None
    for verdict in filter(None, (silence, health_checks.judge_checks(results))):
        if not verdict.proven or len(set(pool.usable()) - set(verdict.culprits)) < fewest:
            return verdict
        attempt.warn(f"{verdict.detail} The job has enough other nodes.")
        allocation.retire_nodes(verdict.culprits, verdict.detail)
    for node, detail in health_checks.doubts(results).items():
        allocation.mark_suspect(attempt, node, detail)
    give_back_surplus(attempt, allocation)
    return None


def _train(attempt: Attempt, allocation: Allocation) -> Verdict | None:
    software.record_image(attempt, allocation.spec.container.image)
    verdict = Launch(attempt, allocation, "train").run()
    early_exit = allocation.workload.conclude(attempt, verdict.cause if verdict else None)
    return Verdict("unknown", early_exit) if early_exit else verdict


def _run_self_test(attempt: Attempt, allocation: Allocation) -> None:
    """Run the self-test of `staffel check`. Each part gets new processes, as a real resume does."""
    for task in allocation.workload.self_test_tasks(attempt):
        if verdict := Launch(attempt, allocation, task).run():
            attempt.record(SelfTestFailed(task=task, detail=verdict.detail))
