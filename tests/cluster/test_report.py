"""The report of a real run with a hang and a node crash, against Slurm's clock and the test's own."""

import time
from datetime import datetime

import pytest
from support import faults, series, wait_for
from support.browser import chart_traces, chromium, open_report
from support.cluster_run import ClusterRun

from staffel.report.html.content import read_report

pytestmark = pytest.mark.slow
_HANG_TIMEOUT_SECONDS = 8
# Slurm's times are whole seconds, and a job's script takes a moment to start the supervisor.
_SLURM_SECONDS, _SCRIPT_SECONDS = 1, 3


def timed(fault, cluster_run):
    """Inject a fault once a step lies past the checkpoint. Return when it hit, and when the run had noticed."""
    cluster_run.await_training()
    wait_for(lambda: cluster_run.run.metrics.read()[-1]["step"] % 5 in (1, 2))
    injected = time.time()
    fault(cluster_run)
    return injected, time.time()


def slurm_times(cluster_run, job):
    fields = ("SubmitTime", "StartTime", "EndTime")
    return [datetime.fromisoformat(cluster_run.cluster.job(job["job_id"], field)).timestamp() for field in fields]


@pytest.mark.long
def test_the_report_accounts_for_a_run_with_a_hang_and_a_node_crash(cluster, lab, tmp_path, cannot_run):
    cluster_run = ClusterRun(cluster, lab, tmp_path, steps=25)
    cluster_run.submit()
    frozen, hang_noticed = timed(faults.freeze_rank, cluster_run)
    crashed, _ = timed(faults.crash_batch_host, cluster_run)
    cluster_run.plant("pause_seconds", 0)
    assert cluster_run.await_end()["state"] == "finished"
    (found,) = cluster.json("report", cluster_run.run.path)["runs"]
    (submitted, first_start, first_end), (_, second_start, end) = (
        slurm_times(cluster_run, it) for it in cluster_run.events("job")
    )

    seconds, wall = found["seconds"], end - submitted
    print(f"Slurm's wall time: {wall} s. The report's: {found}")
    assert abs(seconds.pop("unexplained")) < 0.02 * wall
    assert sum(seconds.values()) == pytest.approx(wall, abs=0.02 * wall + _SLURM_SECONDS)
    # Should Slurm notice the crash before the other node's agent does, nothing records that job's end.
    first_end = first_end if cluster_run.events("abandoned") else crashed
    allocated = first_end - first_start + end - second_start
    slack = 2 * _SCRIPT_SECONDS
    assert seconds["queue"] == pytest.approx(wall - allocated, abs=slack)
    assert sum(found["gpu_hours"].values()) * 3600 / 2 == pytest.approx(allocated, abs=slack)
    assert found["gpu_hours"]["queue"] == 0
    assert _HANG_TIMEOUT_SECONDS < seconds["hangs"] == pytest.approx(hang_noticed - frozen, abs=2)
    assert seconds["failures"] == pytest.approx(first_end - crashed, abs=2 + _SLURM_SECONDS)
    lines = cluster_run.run.metrics.read()
    in_vain = [line for at, line in enumerate(lines) if line["step"] in [later["step"] for later in lines[at + 1 :]]]
    assert seconds["repeated_steps"] == pytest.approx(sum(line["step_seconds"] for line in in_vain), abs=0.002)
    assert min(seconds[cause] for cause in ("repeated_steps", "saves", "validation", "start_up")) > 0
    starts = {span.cause: span.start for span in read_report(cluster_run.run).goodput.spans}
    assert starts["hangs"] == pytest.approx(frozen, abs=2)

    with chromium(cannot_run) as browser, open_report(browser, tmp_path / "report.html") as page:
        assert chart_traces(page, "loss")[0]["y"] == pytest.approx(series(cluster_run.run), rel=1e-4)
        assert [trace["name"] for trace in chart_traces(page, "validation_loss")] == ["code", "prose", "Weighted mean"]
        assert page.locator(".events .failed").all_inner_texts() == ["hardware", "hang"]
        assert page.locator(".nodes code").all_inner_texts() == ["n1", "n2"]
        labels = [trace["text"] for trace in chart_traces(page, "timeline-0") if "text" in trace]
        assert labels == [[job["job_id"] for job in cluster_run.events("job")], ["1", "2", "3"]]
