"""nvidia-smi and the adapters' files are stand-ins here, in the formats that their makers document."""

import os
import resource
import subprocess
import sys
from unittest import mock

import pytest

from staffel.supervise.agents import node_checks
from staffel.supervise.agents.node_checks import run_checks
from staffel.supervise.attempt.health_checks import doubts, judge_checks
from staffel.supervise.attempt.stages import run_attempt


def fault(name, timeout_seconds=20, **arguments):
    return run_checks({name: arguments}, timeout_seconds)[name].get("fault", {}).get("detail")


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("printf '0, 0\\n1, [N/A]\\n'", None),
        ("printf '0, 0\\n'", "it has 1 GPUs"),
        ("printf '0, 0\\n1, 2\\n'", None),
        ("printf '0, [GPU requires reset]\\n1, 0\\n'", "GPU 0"),
        ("echo Unable to determine the device handle; exit 15", "device handle"),
        ("exec sleep 2", "no answer"),
    ],
)
def test_missing_and_broken_gpus_are_found(tmp_path, monkeypatch, script, said):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    found = fault("gpus", 0.3 if said == "no answer" else 20, count=2)
    assert said in found if said else found is None
    if not said:
        assert bool(doubts({"a": run_checks({"gpus": {"count": 2}}, 20)})) == ("1, 2" in script)


def test_ports_that_are_down_missing_or_slow_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(node_checks, "INFINIBAND", tmp_path)
    for name, state, rate in (("up", "4: ACTIVE", 200), ("slow", "4: ACTIVE", 100), ("down", "1: DOWN", 10)):
        (port := tmp_path / name / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text(f"{rate} Gb/sec (4X HDR)\n")
    assert fault("infiniband", adapters=["up", "down"]) == "the port of down is DOWN"
    assert "no adapter gone" in fault("infiniband", adapters=["gone"])
    results = {name: run_checks({"infiniband": {"adapters": [name]}}, 5) for name in ("up", "slow")}
    assert (judge_checks(results), list(doubts(results))) == (None, ["slow"])


def test_a_low_locked_memory_limit_is_found():
    code = "from staffel.supervise.agents.node_checks import *; print(run_checks({'locked-memory': {}}, 5))"
    low = lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))  # noqa: E731
    assert "limit of 64 KiB" in subprocess.check_output([sys.executable, "-c", code], preexec_fn=low, text=True)


def test_file_systems_that_are_missing_or_stand_still_are_found(tmp_path):
    (tmp_path / "data").write_text("x")
    assert fault("file-systems", writable=tmp_path, readable=[tmp_path / "data", tmp_path]) is None
    assert list(tmp_path.iterdir()) == [tmp_path / "data"]
    assert "gone: No such file" in fault("file-systems", writable=tmp_path, readable=[tmp_path / "gone"])
    os.mkfifo(stalled := tmp_path / "stalled")
    assert "no answer" in fault("file-systems", 0.3, writable=tmp_path, readable=[stalled])
    stalled.write_text("")


def test_a_temporary_directory_that_takes_no_file_is_found(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "file"))
    assert f"cannot use {tmp_path}/file" in fault("file-systems", writable=tmp_path, readable=[])


def results(faulty, nodes="abcd"):
    broken = {"fault": {"detail": "it is low", "cause": "config", "retry": "no"}}
    return {node: {"locked-memory": broken if node in faulty else {}} for node in nodes}


def test_a_fault_on_few_nodes_is_theirs():
    verdict = judge_checks(results("bd"))
    assert (verdict.cause, verdict.retry, verdict.culprits, verdict.proven) == ("hardware", "yes", ("b", "d"), True)


def test_a_fault_on_most_nodes_blames_none_and_names_the_way_around():
    verdict = judge_checks(results("abc"))
    assert (verdict.cause, verdict.retry, verdict.culprits) == ("config", "no", ())
    assert "job.skip_checks=[locked-memory]" in verdict.detail


def test_a_job_of_one_node_tries_one_other():
    verdict = judge_checks(results("a", "a"))
    assert (verdict.retry, verdict.culprits) == ("once", ("a",))


def test_a_job_with_too_few_usable_nodes_starts_no_ranks():
    allocation = mock.Mock(**{"node_pool.counts": [2], "node_pool.usable.return_value": ["n1"]})
    allocation.workload.checkpoint_mismatch.return_value = allocation.workload.ending.return_value = None
    allocation.node_pool.is_told_to_end.return_value = False
    verdict = run_attempt(mock.Mock(), allocation)
    assert (verdict.cause, verdict.detail) == ("hardware", "The job needs 2 usable nodes, and has 1.")
