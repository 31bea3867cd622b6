"""The supervisor's decisions about how a job goes on, without a job."""

import pytest

from staffel.run import events
from staffel.run.state import RunState
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.supervise.job.decide import GiveUp, HandOver, Restart, Stop
from staffel.supervise.job.end_reason import CANCELLED, PREEMPTED, TIME_LIMIT, YIELDED
from staffel.supervise.job.job_exits import attempt_result, end_after, end_if_cancelled, may_make_way, root_cause
from staffel.supervise.job.outcome import Outcome
from staffel.workloads.contract import Ending

CRASH = Verdict("unknown", "Rank 1 died.")


@pytest.mark.parametrize(
    ("ending", "usually", "when_preempted"),
    [
        (Ending("finished"), Outcome("finished"), Outcome("finished")),
        (Ending("stopped"), Outcome("stopped"), Outcome("stopped")),
        (Ending("rollback", "A spike."), Verdict("numerics", "A spike."), Verdict("numerics", "A spike.")),
        (Ending("yielded"), YIELDED, PREEMPTED),
        (Ending("paused"), TIME_LIMIT, PREEMPTED),
        (Ending("signalled"), Verdict("unknown", "A rank was sent TERM."), PREEMPTED),
        (None, CRASH, PREEMPTED),
    ],
)
def test_the_workloads_ending_beats_a_crash_in_its_teardown(ending, usually, when_preempted):
    assert attempt_result(ending, CRASH, is_preempted=False) == usually
    assert attempt_result(ending, CRASH, is_preempted=True) == when_preempted


def test_ranks_that_exit_with_status_0_and_no_ending_have_not_finished():
    assert attempt_result(None, None, is_preempted=False).cause == "unknown"


def test_slurms_reason_replaces_a_failure_that_it_caused_but_not_a_more_exact_one():
    dead_node = Verdict("hardware", "Node n2 died.", culprits=("n2",), proven=True)
    assert root_cause(CRASH, None) == CRASH
    assert root_cause(CRASH, CANCELLED) == CANCELLED
    assert root_cause(dead_node, Verdict("hardware", "A node failed.")) == dead_node


def test_a_change_takes_over_at_a_hand_over_and_at_a_restart_only_if_it_has_asked():
    decisions = (HandOver(), Restart(), Stop(), GiveUp(""))
    assert [may_make_way(decision, is_asked_to_yield=False) for decision in decisions] == [True, False, False, False]
    assert [may_make_way(decision, is_asked_to_yield=True) for decision in decisions] == [True, True, False, False]


def test_only_giving_up_and_stopping_end_the_run():
    assert end_after(CRASH, Restart()) is end_after(CRASH, HandOver()) is None
    assert end_after(CRASH, GiveUp("No luck.")).outcome == Outcome("failed", "unknown", "No luck. Rank 1 died.")
    assert end_after(CANCELLED, Stop()).outcome == Outcome("stopped", "cancelled", CANCELLED.detail)
    unsaved = end_after(CRASH, Stop()).outcome
    assert (unsaved.state, unsaved.cause) == ("stopped", None)
    assert "could not save" in unsaved.detail


def test_of_slurms_ends_only_a_scancel_ends_the_run():
    assert [bool(end_if_cancelled(verdict)) for verdict in (None, PREEMPTED, TIME_LIMIT, CANCELLED)] == [0, 0, 0, 1]


def test_a_job_takes_over_once_and_from_the_last_job_that_did_not_leave():
    chain = [*(events.Queued(job_id=job_id, after=[]) for job_id in "123"), events.Left(job_id="2")]
    assert [RunState(chain).predecessor(job_id) for job_id in (None, "1", "3")] == [None, None, "1"]
    assert RunState([*chain, events.JobStarted(job_id="3", host="a")]).predecessor("3") is None


def test_a_successor_does_not_judge_an_attempt_that_its_own_job_has_judged():
    failure = events.Failure(job_id="1", attempt=1, step=0, saved_step=None, is_rollback=False, **vars(CRASH))
    judged = [events.AttemptStarted(job_id="1", attempt=1), failure]
    assert RunState(judged).unjudged_attempt("1") is None
    assert RunState([*judged, events.AttemptStarted(job_id="1", attempt=2)]).unjudged_attempt("1") == 2
