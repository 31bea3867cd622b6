"""The goodput accounting finds again the time that a synthetic run let pass, cause by cause."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.synthetic_history import HistoryWriter, write_eventful_run

from staffel.report.html import content, metric_summary
from staffel.report.html.downsampling import MOST_BUCKETS, Curve
from staffel.report.html.metric_summary import MetricSummary
from staffel.report.submission_status import SubmissionStatus
from staffel.run.checkpoints.manifest import Manifest
from staffel.run.directory import Run
from staffel.run.events import Saved
from staffel.run.sweep import TURN_FILE


@pytest.fixture
def writer(tmp_path):
    """A run of 512 GPUs and two spare nodes that has just saved its 20th step."""
    writer = HistoryWriter(tmp_path / "run", "job.spare_nodes=2")
    writer.job()
    writer.start()
    writer.train(20, save_every=10, validate_every=10)
    return writer


@pytest.fixture
def read(monkeypatch):
    def read(writer, state="finished"):
        monkeypatch.setattr(content, "query_status", lambda _: SubmissionStatus(state))
        monkeypatch.setattr(content.time, "time", lambda: writer.now)
        return content.read_report(writer.run)

    return read


def check(writer, found, seconds=0.1):
    truth = {cause: writer.truth[cause] for cause in found.goodput.seconds}
    assert found.goodput.seconds == pytest.approx(truth, abs=seconds)
    spans = found.goodput.spans
    assert [span.start for span in spans[1:]] == [span.end for span in spans[:-1]]
    assert spans[-1].end - spans[0].start == pytest.approx(sum(found.goodput.seconds.values()))


def finish(writer):
    writer.start()
    writer.train(7)
    return writer.end()


def test_every_cause_gets_its_own_time_and_only_allocated_time_costs_gpu_hours(tmp_path, read):
    writer = write_eventful_run(tmp_path / "run", 2000)
    found = read(writer)
    check(writer, found)
    without_time = [cause for cause, seconds in found.goodput.seconds.items() if seconds < 1]
    assert without_time == ["script", "idle_spares", "unexplained"]
    allocated = {cause: seconds for cause, seconds in writer.truth.items() if cause not in ("queue", "stopped")}
    hours = {cause: 512 * allocated.get(cause, 0) / 3600 for cause in found.goodput.gpu_hours}
    assert found.goodput.gpu_hours == pytest.approx(
        hours | {"idle_spares": 8 * sum(allocated.values()) / 3600}, abs=0.02
    )


def test_time_that_no_line_has_measured_stays_unexplained(writer, read):
    writer.train(3)
    writer.spend("unexplained", 500)
    writer.train(3)
    check(writer, read(writer.end()))


def test_a_job_that_dies_with_its_host_ends_when_its_agents_give_it_up(writer, read):
    writer.train(5, cause="repeated_steps")
    writer.spend("failures", 70)
    writer.record("abandoned", job_id=(dead := writer.job_id), noticed_by="jwb0002")
    writer.job(9000)
    writer.fail("hardware", "The batch host went silent.", job_id=dead)
    check(writer, read(finish(writer)))


def test_a_job_that_dies_without_a_word_costs_nothing_after_its_last_sign_of_life(writer, read):
    writer.train(5, cause="repeated_steps")
    dead, died = writer.job_id, writer.now
    writer.job(9000)
    writer.fail("hardware", "A node failed.", job_id=dead)
    check(writer, found := read(finish(writer)))
    assert found.history.jobs[0].end == pytest.approx(died, abs=0.1)


def test_a_stop_in_the_queue_does_not_lengthen_the_dead_job(writer, read):
    writer.spend("queue", 5000)
    writer.record("stop_requested")
    writer.record("ended", state="stopped", cause=None, detail=None)
    writer.spend("stopped", 700)
    writer.submit()
    writer.job()
    check(writer, read(finish(writer)))


def test_a_chain_that_was_cancelled_in_the_queue_leaves_its_wait_unexplained(writer, read):
    writer.hand_over()
    writer.spend("unexplained", 5000)
    writer.submit()
    writer.job()
    check(writer, read(finish(writer)))


def test_a_start_that_hangs_counts_as_a_hang_from_its_last_event(writer, read):
    writer.crash()
    writer.start()
    writer.hang(1800)
    check(writer, read(finish(writer)))


def test_the_first_steps_extra_time_is_start_up(writer, read):
    writer.crash()
    writer.start()
    writer.train(1, 302)
    writer.truth.update(training=-300, start_up=300)
    writer.train(5)
    check(writer, read(writer.end()))


def test_steps_after_the_one_that_a_run_went_back_to_are_lost(writer, read):
    writer.train(30, cause="repeated_steps")
    writer.end("stopped").spend("stopped", 100)
    writer.submit(from_step=20)
    writer.job()
    check(writer, found := read(finish(writer)))
    assert found.metrics.curves["loss"].extremes[:, 0].tolist() == list(range(1, 28))


def test_a_rollback_loses_the_steps_behind_it_and_is_no_failure(writer, read):
    writer.train(15, cause="repeated_steps", save_every=10)
    writer.spend("repeated_steps", 2)
    writer.record_from_ranks("rollback", step=36, to_step=20)
    writer.spend("shut_down", 15)
    writer.saved_step = 20
    writer.fail("spike", "The loss spiked.", is_rollback=True)
    check(writer, found := read(finish(writer)))
    assert found.metrics.curves["loss"].extremes[:, 0].tolist() == list(range(1, 28))


def test_a_local_runs_wait_for_its_turn_in_a_sweep_is_queue_time(tmp_path, read):
    writer = HistoryWriter(tmp_path / "run")
    frozen = writer.run.submission(1)
    spec = frozen.read("spec")
    frozen.write("spec", spec | {"site": spec["site"] | {"scheduler": "local"}})
    writer.spend("queue", 100)
    assert read(writer, "queued").goodput.seconds["start_up"] == 100
    frozen.write(TURN_FILE, {})
    assert read(writer, "queued").goodput.seconds["queue"] == 100


def test_a_branch_is_charged_nothing_for_its_parents_steps(tmp_path, read):
    writer = HistoryWriter(tmp_path / "branch")
    writer.record("branched", parent=str(tmp_path / "parent"), step=9000)
    writer.saved_step = 9000
    (checkpoint := writer.run.checkpoints / "step_0009000").mkdir()
    Manifest(9000, False, 1, 9000 * writer.spec.tokens_per_step, {}, [], {}, {}).write(checkpoint)
    assert read(writer, "queued").progress.step == 9000
    writer.job()
    check(writer, found := read(finish(writer)))
    assert (found.progress.step, found.goodput.seconds["training"]) == (9007, pytest.approx(14))


def test_one_job_spans_a_change_and_each_part_costs_its_own_gpus(writer, read):
    writer.submit("job.nodes=64", "job.spare_nodes=66")
    writer.submission = 1
    writer.train(4)
    writer.save()
    writer.record_from_ranks("yielded", step=writer.step)
    writer.record("superseded", job_id=writer.job_id, by=2)
    writer.submission, changed = 2, writer.now
    writer.take_over()
    check(writer, found := read(finish(writer)))
    assert [len(job.attempts) for job in found.history.jobs] == [2]
    idle = 8 * (changed - found.history.jobs[0].start) + 264 * (writer.now - changed)
    assert found.goodput.gpu_hours["idle_spares"] == pytest.approx(idle / 3600, abs=0.01)


def test_a_change_that_falls_back_costs_only_a_start_in_the_same_job(writer, read):
    writer.submit("job.spare_nodes=2", "optim.lr=1")
    writer.record_from_ranks("yielded", step=writer.step, submission=1)
    writer.record("superseded", job_id=writer.job_id, by=2, submission=1)
    writer.spend("start_up", 30)
    writer.run.submission(2).withdraw()
    writer.record("fell_back", to=1, detail="Its script ended with status 1.")
    writer.submission = 1
    writer.take_over()
    finish(writer).spend("stopped", 900)
    writer.submission = 2
    writer.submit()
    writer.job()
    check(writer, found := read(finish(writer)))
    assert [len(job.attempts) for job in found.history.jobs] == [2, 1]


def test_a_change_in_the_queue_stays_queue_time(writer, read):
    writer.hand_over()
    writer.spend("queue", 4000)
    writer.submit()
    writer.run.submission(2).write("takeover", {"follows": 1})
    writer.job()
    check(writer, read(finish(writer)))


@pytest.mark.parametrize("skew_seconds", [-3, 3])
def test_a_clock_that_is_a_little_off_moves_no_more_than_its_error(writer, read, skew_seconds):
    writer.crash()
    writer.skew_seconds = skew_seconds
    found = read(finish(writer))
    check(writer, found, 2 * abs(skew_seconds))
    assert all(span.end > span.start for span in found.goodput.spans)


def test_a_live_run_is_counted_until_now(tmp_path, writer, read):
    check(writer, read(writer, "running"))
    writer.spend("unexplained", 900)
    check(writer, read(writer, "running"))
    waiting = HistoryWriter(tmp_path / "waiting")
    waiting.spend("queue", 86400)
    check(waiting, found := read(waiting, "queued"))
    assert found.goodput.total_gpu_hours == 0
    waiting.job()
    waiting.start()
    waiting.spend("start_up", 100)
    check(waiting, read(waiting, "running"))


@pytest.mark.slow
def test_a_local_run_has_no_queue_and_no_job_ids(lab):
    found = content.read_report(lab.reference())
    seconds, events = found.goodput.seconds, found.run.events.read()
    assert found.goodput.wall_seconds == pytest.approx(events[-1]["time"] - events[0]["time"], abs=0.01)
    assert abs(seconds["unexplained"]) < 0.02 * found.goodput.wall_seconds
    assert seconds["queue"] == seconds["hangs"] == seconds["failures"] == seconds["repeated_steps"] == 0
    assert seconds["saves"] >= sum(save.blocked_seconds for save in found.state.all(Saved)) - 0.01
    assert [job.id for job in found.history.jobs] == [None]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 20), st.booleans()), max_size=6), st.integers(20, 3000))
def test_the_later_line_counts_and_torn_ones_do_not_wherever_the_file_is_cut(tmp_path_factory, attempts, block_bytes):
    text, expected = "", {}
    for attempt, (first, count, is_torn) in enumerate(attempts):
        for step in range(first, first + count):
            expected = {earlier: loss for earlier, loss in expected.items() if earlier < step} | {step: attempt}
            text += json.dumps({"step": step, "attempt": attempt, "loss": attempt}) + "\n"
        text += '{"step": 1, "validation_losses": {"a": 1}\n' if is_torn else ""
    (path := tmp_path_factory.getbasetemp() / "metrics.jsonl").write_text(text + '{"step": 2, "lo')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metric_summary, "_BLOCK_BYTES", block_bytes)
        assert MetricSummary(Run(path.parent).metric_history()).curves["loss"].extremes[:, [0, 2]].tolist() == [
            list(pair) for pair in expected.items()
        ]


def test_thinning_keeps_the_spikes_the_ends_and_the_mean():
    steps = np.arange(500_001, 700_001)
    values = np.random.default_rng(0).normal(3, 0.01, len(steps))
    values[[77_777, 77_778, 150_000]] = 9, 1, np.nan
    curve = Curve()
    for block in reversed(np.array_split(np.column_stack([steps, steps, values]), 17)):
        curve.add(block)
    assert len(curve.extremes) <= 2 * MOST_BUCKETS + 2
    curve.thin(50)
    kept = dict(curve.extremes[:, [0, 2]].tolist())
    assert list(kept) == sorted(kept)
    assert [kept[step] for step in (500_001, 577_778, 577_779, 700_000)] == [values[0], 9, 1, values[-1]]
    assert curve.means[:, 2] == pytest.approx(3, abs=0.005)
