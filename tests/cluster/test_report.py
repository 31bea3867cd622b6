"""The report of a real run with a hang and a node crash, against Slurm's clock and the test's own."""

import time
from datetime import datetime

import pytest
from support import faults, series, wait_for
from support.browser import chromium, drawn, opened
from support.cluster_run import Scene

from staffel.report.html.content import read_report

pytestmark = pytest.mark.slow
_HANG_TIMEOUT_SECONDS = 8
# Slurm's times are whole seconds, and a job's script takes a moment to start the supervisor.
_SLURM_SECONDS, _SCRIPT_SECONDS = 1, 3


def timed(strike, scene):
    """It strikes when a step lies past the checkpoint. Returns when it struck, and when the run had noticed."""
    scene.await_training()
    wait_for(lambda: scene.run.metrics.read()[-1]["step"] % 5 in (1, 2))
    struck = time.time()
    strike(scene)
    return struck, time.time()


def slurm_times(scene, job):
    fields = ("SubmitTime", "StartTime", "EndTime")
    return [datetime.fromisoformat(scene.cluster.job(job["job_id"], field)).timestamp() for field in fields]


@pytest.mark.long
def test_the_report_accounts_for_a_run_with_a_hang_and_a_node_crash(cluster, lab, tmp_path, cannot_run):
    scene = Scene(cluster, lab, tmp_path, steps=25)
    scene.submit()
    frozen, hang_noticed = timed(faults.freeze_rank, scene)
    crashed, _ = timed(faults.crash_batch_host, scene)
    scene.plant("pause_seconds", 0)
    assert scene.await_end()["state"] == "finished"
    (found,) = cluster.json("report", scene.run.path)["runs"]
    (submitted, first_start, first_end), (_, second_start, end) = (slurm_times(scene, it) for it in scene.events("job"))

    seconds, wall = found["seconds"], end - submitted
    print(f"Slurm's wall time: {wall} s. The report's: {found}")
    assert abs(seconds.pop("unexplained")) < 0.02 * wall
    assert sum(seconds.values()) == pytest.approx(wall, abs=0.02 * wall + _SLURM_SECONDS)
    # Should Slurm notice the crash before the other node's agent does, nothing records that job's end.
    first_end = first_end if scene.events("abandoned") else crashed
    allocated = first_end - first_start + end - second_start
    slack = 2 * _SCRIPT_SECONDS
    assert seconds["queue"] == pytest.approx(wall - allocated, abs=slack)
    assert sum(found["gpu_hours"].values()) * 3600 / 2 == pytest.approx(allocated, abs=slack)
    assert found["gpu_hours"]["queue"] == 0
    assert _HANG_TIMEOUT_SECONDS < seconds["hangs"] == pytest.approx(hang_noticed - frozen, abs=2)
    assert seconds["failures"] == pytest.approx(first_end - crashed, abs=2 + _SLURM_SECONDS)
    lines = scene.run.metrics.read()
    in_vain = [line for at, line in enumerate(lines) if line["step"] in [later["step"] for later in lines[at + 1 :]]]
    assert seconds["repeated_steps"] == pytest.approx(sum(line["step_seconds"] for line in in_vain), abs=0.002)
    assert min(seconds[cause] for cause in ("repeated_steps", "saves", "validation", "start_up")) > 0
    starts = {span.cause: span.start for span in read_report(scene.run).goodput.spans}
    assert starts["hangs"] == pytest.approx(frozen, abs=2)

    with chromium(cannot_run) as browser, opened(browser, tmp_path / "report.html") as page:
        assert drawn(page, "loss")[0]["y"] == pytest.approx(series(scene.run), rel=1e-4)
        assert [trace["name"] for trace in drawn(page, "validation_loss")] == ["code", "prose", "Weighted mean"]
        assert page.locator(".events .failed").all_inner_texts() == ["hardware", "hang"]
        assert page.locator(".nodes code").all_inner_texts() == ["n1", "n2"]
        labels = [trace["text"] for trace in drawn(page, "timeline-0") if "text" in trace]
        assert labels == [[job["job_id"] for job in scene.events("job")], ["1", "2", "3"]]
