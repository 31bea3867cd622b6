"""A flexible job's size: when it shrinks, which nodes it keeps, and which sizes it rules out."""

import dataclasses
import json
import time
from unittest import mock

import pytest
from support import script_run

from staffel.cluster.rank_command import RankCommand
from staffel.run import events
from staffel.run.directory import Attempt
from staffel.run.sizes import Sizes
from staffel.supervise.agents.node_pool import NodePool
from staffel.supervise.attempt.surplus import nodes_to_keep
from staffel.supervise.attempt.timeouts import Timeouts
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.supervise.job.decide import GiveUp, HandOver, PastFailure, Restart, Situation, decide
from staffel.supervise.job.sizing import allowed_counts, has_fitted, rule_out_size
from staffel.train.script.stopping import Stopper
from staffel.workloads.registry import workload_for

FOUR = Situation(nodes=("a", "b", "c", "d"), needed_nodes=4, fewest_nodes=2, retries=2, max_rollbacks=0)
DEAD = PastFailure(Verdict("hardware", "", culprits=("b",), proven=True), 1)
SUSPECTED = PastFailure(Verdict("unknown", "", culprits=("b",)), 1)
FULL = Verdict("memory", "A GPU is full.", "no")


@pytest.fixture
def submission(lab, tmp_path, monkeypatch):
    """A script's submission that may train on 1, 2, 4 or 8 nodes. It is a local one, so that no Slurm is asked."""
    monkeypatch.chdir(tmp_path)
    script_run.write_spec()
    frozen = lab.freeze("spec.yaml", "job.hang_timeout=100s", "workload.save_time=100s")
    monkeypatch.setattr(Sizes, "of", lambda _submission: Sizes.from_counts(1, 2, 4, 8))
    return frozen


def launch(submission, attempt, nodes, *, saves):
    submission.record(events.Launched(attempt=attempt, task="train", nodes=[f"n{node}" for node in range(nodes)]))
    if saves:
        submission.record(events.Saved(attempt=attempt, step=attempt, permanent=False, bytes=1))


def fail(submission, attempt, verdict):
    verdict = rule_out_size(submission, attempt, verdict)
    facts = json.loads(json.dumps(dataclasses.asdict(verdict)))
    submission.record(events.Failure(job_id=None, attempt=attempt, step=0, saved_step=None, is_rollback=False, **facts))
    return verdict


def test_a_job_goes_on_without_a_dead_node_down_to_its_smallest_size():
    assert decide([DEAD], FOUR) == Restart(("b",))
    assert decide([DEAD], dataclasses.replace(FOUR, nodes=("a", "b"), needed_nodes=2)) == HandOver(("b",))


def test_a_suspected_node_costs_a_size_only_before_the_last_try():
    patient = dataclasses.replace(FOUR, retries=3)
    assert [decide([SUSPECTED] * count, patient) for count in (1, 2, 3)] == [Restart(), Restart(), Restart(("b",))]
    assert isinstance(decide([SUSPECTED] * 4, patient), GiveUp)


def test_a_slow_node_trains_on_unless_the_size_holds_without_it(submission):
    scheduler = mock.Mock(allocated_nodes=lambda: list("abcde"), this_job_id=lambda: None)
    pool = NodePool(submission, scheduler, workload_for(submission))
    try:
        pool.avoid("a")
        assert pool.pick() == list("bcde")
        pool.retire("b")
        assert pool.pick() == list("acde")
        pool.retire("c")
        assert pool.pick() == list("de")
    finally:
        pool.close()


@pytest.mark.parametrize(
    ("spares", "host", "kept"), [(0, "a", "ab"), (1, "a", "abc"), (0, "e", "abe"), (1, "e", "abe")]
)
def test_a_job_keeps_its_spares_and_its_batch_host(spares, host, kept):
    assert nodes_to_keep("ab", "abcde", spares, host) == set(kept)


def test_srun_gets_the_attempts_counts():
    command = RankCommand(srun=("srun", "--nodes=4", "--ntasks=16", "--ntasks-per-node=4"), program=("x", "--nodes=4"))
    words = ["srun", "--nodelist=a,b", "--nodes=2", "--ntasks=8", "--ntasks-per-node=4", "x", "--nodes=4"]
    assert command.on_nodes(["a", "b"], 4).words == words


@pytest.mark.parametrize("phase", ["start", "load", "first step", "step", "save", "script start", "script training"])
def test_half_the_nodes_get_twice_the_time(submission, phase):
    full = Timeouts(submission.launch_spec(), 500, None)
    assert dataclasses.replace(full, slowdown=2).seconds([phase], 0) == 2 * full.seconds([phase], 0)


def test_a_script_on_half_the_nodes_is_asked_to_save_twice_as_early(submission, monkeypatch):
    spec, attempt = submission.launch_spec(), Attempt(submission, 1)
    spec = dataclasses.replace(spec, job=dataclasses.replace(spec.job, nodes=4, min_nodes=2, ranks_per_node=1))
    attempt.path.mkdir(parents=True)
    attempt.set_deadline(time.time() + 150)
    for ranks, asks in ((4, 0), (2, 1)):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        heartbeat = mock.Mock(got_sigterm=False, **{"files.rank": 0, "files.stop_file.exists.return_value": False})
        Stopper(attempt, spec, heartbeat, mock.Mock(), mock.Mock(lines_with_steps=0)).poll()
        assert heartbeat.ask_all_ranks_to_stop.call_count == asks


@pytest.mark.parametrize(("saved_on", "counts"), [(4, [4, 8]), (None, [8]), (1, [8])])
def test_out_of_memory_on_few_nodes_asks_for_the_next_size_that_has_saved(submission, saved_on, counts):
    launch(submission, 1, saved_on or 4, saves=bool(saved_on))
    launch(submission, 2, 1, saves=False)
    verdict = fail(submission, 2, FULL)
    assert allowed_counts(submission) == counts
    now = dataclasses.replace(FOUR, nodes=("a",), needed_nodes=1, fewest_nodes=counts[0])
    assert decide([PastFailure(verdict, 0)], now) == HandOver()


def test_out_of_memory_at_the_full_size_ends_the_run(submission):
    launch(submission, 1, 8, saves=False)
    assert (fail(submission, 1, FULL), allowed_counts(submission)) == (FULL, [1, 2, 4, 8])


def test_a_gpu_that_may_be_occupied_rules_a_size_out_only_the_second_time_without_progress(submission):
    occupied = Verdict("memory", "", "once", ("n0",))
    for attempt, saves, smallest in ((1, False, 1), (2, True, 1), (3, False, 8)):
        launch(submission, attempt, 2, saves=saves)
        fail(submission, attempt, occupied)
        assert allowed_counts(submission)[0] == smallest


def test_a_model_that_has_fitted_on_many_nodes_is_not_known_to_fit_on_fewer(submission):
    launch(submission, 1, 4, saves=True)
    assert [has_fitted(submission.state(), nodes) for nodes in (2, 4, 8)] == [False, True, True]
