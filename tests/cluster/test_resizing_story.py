"""The real trainer takes what the queue gives: it starts small, grows, loses a node and finishes, all by itself."""

import itertools

import pytest
from support import faults
from support.cluster import Cluster
from support.flexible_run import FlexibleRun

pytestmark = pytest.mark.slow


@pytest.mark.long
@pytest.mark.parametrize("shape", ["test", "psslurm"])
@pytest.mark.usefixtures("can_have_a_cluster")
def test_a_run_starts_on_two_nodes_grows_to_four_loses_one_and_keeps_its_losses(lab, tmp_path, shape):
    kills_job = shape == "psslurm"
    with Cluster(tmp_path / "cluster").started(shape) as cluster:
        flexible = FlexibleRun(cluster, lab, tmp_path, steps=100)
        flexible.add_competitor(1)
        flexible.add_competitor(1)
        # The pause leaves so much time to go that growing pays.
        settings = (f"site.node_failure_kills_job={kills_job}", "checkpoint.every_steps=0", "checkpoint.every=2s")
        flexible.submit(*settings, "job.hang_timeout=30s", pause_seconds=4)
        flexible.await_training_on(2)

        flexible.end_competitors()
        flexible.await_training_on(4)

        failure = faults.crash_worker(flexible)
        flexible.await_training_on(3)
        assert (flexible.last("job")["job_id"] != failure["job_id"]) == kills_job

        status = flexible.finish()
    assert [nodes for nodes, _ in itertools.groupby(flexible.nodes_by_step().values())] == [2, 4, 3]
    assert (status["attempt"], status["excluded"]) == (3, failure["culprits"])
    assert len(flexible.events("submitted")) == 1
    # Growing repeats no step.
    small = [line["step"] for line in flexible.run.metrics.read() if line["attempt"] == 1]
    assert flexible.events("resumed")[0]["step"] == small[-1]
