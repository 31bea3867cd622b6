"""`staffel logs`."""

import json
import re
import subprocess
import sys
from unittest import mock

import pytest
from support.synthetic_run import DAY, SyntheticRun, command, lost_peer_traceback, path_with_squeue

from staffel.cli.run import logs
from staffel.report.logs.tracebacks import TracebackSplitter, group_alike

NODES = [f"jwb{number:04}" for number in range(128)]
OWN_FAULT = 'Traceback (most recent call last):\n  File "/a/model.py", line 7, in forward\nRuntimeError: ECC error\n'


@pytest.fixture
def it(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with_squeue(tmp_path))
    return SyntheticRun(lab, tmp_path / "big", job__ranks_per_node=4).start_job(DAY, nodes=NODES)


def test_512_copies_of_a_traceback_are_one_and_the_odd_ranks_stand_out(it):
    it.log(0, "step 7  loss 3.1\n")
    for rank in range(512):
        it.log(rank, {317: OWN_FAULT, 40: "its last words\n"}.get(rank) or lost_peer_traceback(rank))
    text = command("logs", "big")
    assert (text.count("Connection closed by peer"), text.count("frame #0"), len(text.splitlines()) < 25) == (
        1,
        1,
        True,
    )
    assert "traceback from 510 ranks on 128 nodes: 0-39, 41-316, 318-511 <==" in text
    assert f"traceback from ONLY rank 317 on jwb0079 <==\n{OWN_FAULT}==> no traceback from rank 40 on jwb0010" in text
    assert "step 7  loss 3.1" in text
    assert "its last words" in text
    found = json.loads(command("logs", "big", "--json"))
    assert [len(group["ranks"]) for group in found["tracebacks"]] == [510, 1]
    assert found["logs"][str(it.run.rank_log(1, 0))][1:] == lost_peer_traceback(0).splitlines()


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        ("OSError: alpha cannot reach [fe80::a:1%ib0]", "OSError: beta cannot reach [fe80::bc:22%ib0]", True),
        ("Error: tried to allocate 1.50 GiB on GPU 0", "Error: tried to allocate 20.00 GiB on GPU 3", True),
        ("RuntimeError: CUDA error 700", "RuntimeError: CUDA error 214", False),
        ('  File "/a/b.py", line 7, in f', '  File "/a/b.py", line 8, in f', False),
        ('  File "/tmp/job1/b.py", line 7, in f', '  File "/tmp/job2/b.py", line 7, in f', True),
    ],
)
def test_only_who_and_when_may_differ_within_a_fold(one, other, are_alike):
    assert (len(group_alike([(0, [one]), (1, [other])], {0: "alpha", 1: "beta"})) == 1) == are_alike


@pytest.mark.parametrize(
    "code",
    ["try:\n  1/0\nexcept Exception:\n  int('x')", "import faulthandler, os; faulthandler.enable(); os.abort()"],
    ids=["chained", "abort"],
)
def test_what_python_prints_is_one_traceback(code):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    lines = subprocess.run([sys.executable, "-Sc", no_core + code], capture_output=True, text=True).stderr.splitlines()
    assert list(TracebackSplitter().pieces(["before", *lines, "after"])) == ["before", lines, "after"]


def test_ranks_and_nodes_are_picked_and_a_node_is_found_in_its_last_attempt(it):
    for rank in range(12):
        it.log(rank, f"first {'abcdefghijkl'[rank] if rank < 8 else rank}\n")
    it.start_attempt(0, [NODES[0], NODES[2]])
    for rank in range(8):
        it.log(rank, f"second {rank}\n")
    assert re.findall(r"first \w", command("logs", "big", "--node=jwb0001")) == [f"first {group}" for group in "efgh"]
    assert command("logs", "big", "--node=jwb[0002-0003]").splitlines()[0].endswith("4 ranks on jwb0002: 4-7 <==")
    assert command("logs", "big", "--rank=5").splitlines()[1:] == ["second 5"]
    assert command("logs", "big", "--rank=all").count("second") == 1
    assert "first b" in command("logs", "big", "--rank=1,9", "--attempt=1")
    for wrong in ("--rank=9", "--rank=x", "--node=n7", "--node=n[", "--attempt=3"):
        command("logs", "big", wrong, status=2)


def test_no_log_steers_the_terminal(it):
    it.run.rank_log(1, 0).write_bytes(b"\x1b[31mred\x1b[0m \x1b]52;c;x\x07 \xc2\x9b2J \xff \xe2\x80\xaehalf a li")
    assert command("logs", "big").splitlines()[-1] == "red \\x1b]52;c;x\\x07 \\x9b2J \ufffd \\u202ehalf a li"


def test_a_job_that_failed_before_its_ranks_is_not_hidden_by_an_earlier_submission(it):
    it.log(0, "yesterday\n")
    it.end(0, "stopped")
    it.submit(0)
    it.record(0, "queued", job_id="8", after=[])
    assert "yesterday" in command("logs", "big")
    it.run.job_log("8").write_text("no such module\n")
    assert command("logs", "big").splitlines()[1:] == ["no such module"]


def test_following_gives_each_line_once_through_attempts_jobs_and_submissions(it, monkeypatch):
    def crash():
        for rank in range(8):
            it.log(rank, lost_peer_traceback(rank))
        it.fail(0, "network", "A link failed.")

    def two_attempts_within_a_round():
        it.log(0, "<2>\n")
        for number in (3, 4):
            it.start_attempt(0, NODES)
            it.log(0, f"<{number}>\n")

    def next_job(job_id, number):
        it.start_job(0, job_id, NODES, successor="9")
        it.run.job_log(job_id).write_text(f"<{number}>\n")
        it.log(0, f"<{number + 1}>\n")

    for rank in range(8):
        it.log(rank, "" if rank else "<0>\n")
    story = [
        lambda: it.log(0, "<"),
        lambda: it.log(0, "1>\n"),
        crash,
        two_attempts_within_a_round,
        lambda: next_job("2", 5),
        lambda: (it.end(0, "stopped"), it.submit(0), next_job("3", 7)),
        lambda: (it.log(0, "<9>"), it.end(0, "finished")),
    ]
    monkeypatch.setattr(logs, "time", mock.Mock(sleep=lambda _: story.pop(0)()))
    text = command("logs", "big", "--follow")
    assert re.findall(r"<(\d)>", text) == list("0123456789")
    assert text.count("Connection closed") == text.count("traceback from 8 ranks") == 1
