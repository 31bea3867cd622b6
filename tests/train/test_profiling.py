import gzip
import json
import os
import pickle
import shutil
import subprocess
from functools import partial

import pytest
from support import ROOT, events, rank_faults, series, staffel
from support.lab import layout

from staffel.errors import InputError
from staffel.report.status.run_status import read_status
from staffel.run.directory import Run

TWO = layout(2)


def ranges(path):
    trace = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return [each["name"] for each in trace if each.get("cat") == "user_annotation"]


@pytest.mark.slow
def test_a_slow_trace_holds_the_chosen_steps_and_changes_nothing_else(lab):
    chosen = ("profile.tool=torch", "profile.steps=3-4", "profile.ranks=1", "job.hang_timeout=1s")
    run = lab.train(*TWO, *chosen, rank_fault=partial(rank_faults.slow_profiler, 3))
    (trace,) = run.attempt_path(1).glob("*profile*")
    assert trace.name == "profile-1.json.gz"
    assert [name for name in ranges(trace) if name.startswith("step")] == ["step 3", "step 4"]
    assert (ranges(trace).count("forward"), ranges(trace).count("optimizer")) == (4, 2)
    assert [line["step"] for line in run.metrics.read() if line.get("profiled")] == [3, 4]
    assert events(run, "setback") == events(run, "slow") == []
    assert series(run) == series(lab.reference(*TWO))


@pytest.mark.slow
def test_a_stop_within_the_traced_steps_leaves_their_trace(lab):
    chosen = ("profile.tool=torch", "profile.steps=2-9")
    run = lab.train(*chosen, rank_fault=partial(rank_faults.stop_during, 2), ends="stopped")
    assert "step 2" in ranges(run.trace(1, 0, "torch"))


@pytest.mark.slow
def test_running_out_of_memory_leaves_a_snapshot_and_keeps_its_diagnosis(lab):
    run = lab.train(rank_fault=partial(rank_faults.run_out_of_gpu_memory, 2), ends="failed")
    assert read_status(run).cause == "memory"
    assert "segments" in pickle.loads((run.attempt_path(1) / "memory-0.pickle").read_bytes())


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("profile.steps=10-11", "among steps 1 to 10"),
        ("profile.steps=2,4", "has a gap"),
        ("profile.ranks=1", "among ranks 0 to 0"),
        ("profile={tool: nsys, nsys: no-such-nsys}", "this machine has no no-such-nsys"),
    ],
)
def test_a_profile_that_cannot_be_taken_is_refused(lab, override, said):
    with pytest.raises(InputError, match=said):
        lab.freeze(lab.spec, "profile.tool=torch", override)


@pytest.mark.parametrize(
    ("rank", "task", "printed"),
    [(1, "train", "0077\nrank"), (0, "train", "rank"), (2, "train", "rank"), (1, "replay", "rank")],
)
def test_only_the_chosen_ranks_train_under_the_profiler(rank, task, printed):
    place = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "32", "STAFFEL_TASK": task}
    profiler = ["bash", "-c", 'umask; exec "$@"', "profiler"]
    command = ["bash", ROOT / "launch/rank.sh", ".", "--on-ranks", "1,20", *profiler, "--", "echo", "rank"]
    assert subprocess.check_output(command, env=os.environ | place, text=True).strip() == printed


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("nsys"), reason="needs Nsight Systems, and pip install nvtx")
def test_nsight_reports_the_last_steps_before_the_ranks_are_killed(lab, tmp_path):
    chosen = ("profile.tool=nsys", "profile.steps=9-10", "profile.ranks=1", "run_dir=100%h")
    staffel("submit", lab.spec, *TWO, *chosen, f"env.PYTHONPATH={os.environ.get('PYTHONPATH', '')}")
    run = Run(tmp_path / "100%h")
    (report,) = run.attempt_path(1).glob("*.nsys-rep")
    summary = subprocess.check_output(["nsys", "stats", "--report=nvtx_sum", shutil.copy(report, ".")], text=True)
    assert [f":step {step} " in summary for step in (8, 9, 10)] == [False, True, True]
    assert series(run) == series(lab.reference(*TWO))
