"""The ranks of one submission train the same steps on any of its sizes."""

import shutil
import socket

import pytest
from support import largest_gap, series, wait_for
from support.forking import ForkedRanks

from staffel.run.checkpoints import committed

long = pytest.mark.long


def train_on(submission, ranks, tmp_path):
    """Start the ranks as the supervisor would, and return the attempt's metrics."""
    attempt = submission.run.begin_attempt(submission)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (heartbeats := tmp_path / f"heartbeats-{attempt.number}").mkdir()
    variables = {"STAFFEL_ATTEMPT": attempt.number, "STAFFEL_TASK": "train", "STAFFEL_BEACONS": heartbeats}
    variables |= {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **submission.claim_variables}
    processes = ForkedRanks(None, attempt, None, {name: str(value) for name, value in variables.items()}, ranks)
    try:
        wait_for(processes.have_ended, 240)
        assert not processes.exits(), submission.run.rank_log(attempt.number, 0).read_text()
    finally:
        processes.stop()
    return [line for line in submission.run.metrics.read() if line["attempt"] == attempt.number]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "layout", "sizes"),
    [
        ((), (), (2, 1)),
        pytest.param(("train.batch_ramp={start: 12, tokens: 2500}", "validation.samples=17"), (), (3, 2), marks=long),
        pytest.param(
            ("model.experts={count: 4, top_k: 2}", "optim.name=muon"), ("parallel.expert=2",), (2, 4), marks=long
        ),
        pytest.param((), ("parallel.pipeline=2",), (4, 2), marks=long),
    ],
)
def test_a_run_that_resumes_on_another_size_has_a_rigid_runs_losses(
    lab, monkeypatch, tmp_path, training, layout, sizes
):
    reference = lab.reference(*training)
    monkeypatch.setattr("shutil.which", lambda name: name)
    job = ("site=testcluster", "job.nodes=4", "job.min_nodes=1", f"train.micro_batch={1 if 3 in sizes else 6}")
    submission = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}", *training, *layout, *job)
    run = submission.run
    train_on(submission, sizes[0], tmp_path)
    shutil.rmtree(committed.newest(run).path)
    assert [line["step"] for line in train_on(submission, sizes[1], tmp_path)] == [6, 7, 8, 9, 10]
    for field in ("loss", "validation_loss"):
        print(field, gap := largest_gap(series(run, field), series(reference, field)))
        assert gap < 1e-5
    assert (series(run, "lr"), series(run, "tokens")) == (series(reference, "lr"), series(reference, "tokens"))
    assert committed.newest(run).manifest.position == committed.newest(reference).manifest.position
