"""The restart decision, against generated histories."""

import dataclasses
from typing import get_args

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from staffel.supervise.diagnosis.verdict import Cause, Retry, Verdict
from staffel.supervise.job.decide import GiveUp, HandOver, PastFailure, Restart, Situation, Stop, decide

NODES = ("a", "b", "c", "d")
NOW = Situation(nodes=("a", "b"), needed_nodes=2, retries=2, max_rollbacks=3, pause_seconds=10)
SPARE = dataclasses.replace(NOW, nodes=("a", "b", "c"))
CRASH = Verdict("unknown", "")
OUTAGE = Verdict("network", "")
KILLED = Verdict("unknown", "", culprits=("b",))
DEAD = Verdict("hardware", "", culprits=("b",), proven=True)
TIME_LIMIT, PREEMPTED = Verdict("time-limit", ""), Verdict("preempted", "")

hosts = st.lists(st.sampled_from(NODES), unique=True).map(tuple)
faults = st.builds(
    lambda cause, retry, culprits, proven: Verdict(cause, "", retry, culprits, (), proven and bool(culprits)),
    st.sampled_from([cause for cause in get_args(Cause) if cause not in ("preempted", "time-limit", "cancelled")]),
    st.sampled_from(("yes", "yes", *get_args(Retry))),
    hosts,
    st.booleans(),
)
verdicts = st.one_of(faults, st.sampled_from([TIME_LIMIT, PREEMPTED]))
steps = st.integers(0, 4)
failures = st.one_of(
    st.builds(PastFailure, verdicts, steps, st.none() | steps),
    st.builds(PastFailure, st.just(Verdict("numerics", "")), steps, st.none() | steps, st.just(True)),
)
histories = st.lists(failures, min_size=1, max_size=12)
situations = st.builds(
    Situation, hosts, st.integers(1, 3), st.integers(0, 3), st.integers(1, 3), st.booleans(), st.booleans()
)
thousand = settings(max_examples=1000)


@pytest.mark.slow
@thousand
@given(histories, situations)
def test_a_restart_has_enough_sound_nodes_and_time_and_blames_only_culprits(history, now):
    decision, verdict = decide(history, now), history[-1].verdict
    assert set(decision.faulty) <= set(verdict.culprits)
    assert decision == decide(list(history), now)
    if isinstance(decision, Restart) and now.has_queue:
        assert len(set(now.nodes) - set(decision.faulty)) >= now.needed_nodes
        assert now.has_time
        assert verdict.cause not in ("time-limit", "preempted")
        assert not verdict.proven or decision.faulty == verdict.culprits


@given(histories, situations)
def test_a_person_is_always_obeyed(history, now):
    assert isinstance(decide(history, dataclasses.replace(now, stop_asked=True)), Stop)
    assert isinstance(decide([*history, PastFailure(Verdict("cancelled", "", "no"), 1)], now), Stop)


@given(histories, situations, faults)
def test_what_a_restart_cannot_mend_stops_at_once(history, now, fault):
    assert isinstance(decide([*history, PastFailure(dataclasses.replace(fault, retry="no"), 9, 9)], now), GiveUp)


@given(histories, situations, verdicts)
def test_a_run_that_gets_further_is_never_given_up(history, now, verdict):
    assume(now.retries and verdict.retry != "no")
    assert isinstance(decide([*history, PastFailure(verdict, 9, saved_step=9)], now), Restart | HandOver)


@given(histories, situations)
def test_a_preemption_is_never_held_against_the_run(history, now):
    assert decide([*history, PastFailure(PREEMPTED, 0)], now) == HandOver()


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(failures, min_size=19, max_size=19), situations, st.none() | st.just(3))
def test_no_sequence_of_failures_restarts_for_ever(sequence, now, saved_step):
    stuck = [
        dataclasses.replace(each, saved_step=saved_step, verdict=CRASH if each.verdict == PREEMPTED else each.verdict)
        for each in [*sequence, *sequence[:1]]
    ]
    assert any(isinstance(decide(stuck[: count + 1], now), GiveUp) for count in range(len(stuck)))


@given(histories, situations)
def test_a_local_run_neither_excludes_its_machine_nor_waits_for_a_successor(history, now):
    assume(history[-1].verdict not in (TIME_LIMIT, PREEMPTED))
    decision = decide(history, dataclasses.replace(now, has_queue=False))
    assert not decision.faulty
    assert not isinstance(decision, HandOver)


@pytest.mark.parametrize(
    ("history", "now", "expected"),
    [
        ([(DEAD, 7)], SPARE, Restart(("b",))),
        ([(DEAD, 7)], NOW, HandOver(("b",))),
        ([(DEAD, 7)] * 5, SPARE, Restart(("b",))),
        ([(KILLED, 7)], SPARE, Restart()),
        ([(KILLED, 7), (KILLED, 8)], SPARE, Restart(("b",))),
        ([(KILLED, 7), (KILLED, 8)], NOW, Restart()),
        ([(KILLED, 7), (KILLED, 7)], NOW, HandOver(("b",))),
        ([(CRASH, 7)] * 2, NOW, Restart()),
        ([(CRASH, 7)] * 3, NOW, GiveUp("3 attempts failed after step 7.")),
        ([(CRASH, step) for step in range(11)], NOW, GiveUp("11 attempts in a row led to no new checkpoint.")),
        ([(Verdict("memory", "", "once", ("b",)), 0)], NOW, HandOver(("b",))),
        ([(Verdict("numerics", "", "once"), step) for step in (7, 8)], NOW, GiveUp("A restart did not help.")),
        ([(Verdict("storage", ""), step) for step in (7, 8)], NOW, Restart(pause_seconds=20)),
        ([(OUTAGE, 7), (Verdict("network", "", "once"), 7)], NOW, Restart(pause_seconds=20)),
        ([(CRASH, 7), (Verdict("unknown", "", "once"), 0)], NOW, Restart()),
        ([(OUTAGE, 7)] * 6, NOW, Restart(pause_seconds=300)),
        ([(OUTAGE, 7)] * 7, NOW, HandOver()),
        ([(TIME_LIMIT, 0)] * 3, NOW, GiveUp("3 attempts failed after step 0.")),
    ],
)
def test_known_cases(history, now, expected):
    assert decide([PastFailure(*each) for each in history], now) == expected
