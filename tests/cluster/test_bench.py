import signal
import subprocess
from pathlib import Path

import pytest
from support import STAFFEL, wait_for


@pytest.mark.long
def test_a_scaling_bench_runs_its_sizes_as_jobs_of_their_own(cluster, lab):
    found = cluster.json("bench", lab.spec, "site=testcluster", "env.OMP_NUM_THREADS=1", "--nodes=1,2,5", "--steps=5")
    one, two, five = found["variants"]
    assert [each["state"] for each in found["variants"]] == ["finished", "finished", "refused"]
    speeds = [each["measured"]["tokens_per_second"] for each in (one, two)]
    assert two["measured"]["scaling_efficiency"] == pytest.approx(speeds[1] / speeds[0] / 2)
    assert five["detail"].startswith("train.global_batch=24 is not a multiple")
    assert Path(found["plot"]).exists()
    wait_for(lambda: not cluster.jobs())


@pytest.mark.long
def test_a_bench_that_is_left_keeps_its_jobs_until_it_is_stopped(cluster, lab, tmp_path):
    held = ("bench", lab.spec, "site=testcluster", "job.sbatch.hold=true", "--nodes=1,2")
    with subprocess.Popen([*cluster.prefix, "run", STAFFEL, *held]) as process:
        wait_for(lambda: len(cluster.jobs()) == 2)
        wait_for(lambda: all("handed_in" in it.read_text() for it in tmp_path.glob("runs/*/*/*/events.jsonl")))
        process.send_signal(signal.SIGTERM)
    assert len(cluster.jobs()) == 2
    found = cluster.json("bench", next(tmp_path.glob("runs/small.benches/*")), "--stop")
    assert [each["state"] for each in found["variants"]] == ["stopped", "stopped"]
    wait_for(lambda: not cluster.jobs())
