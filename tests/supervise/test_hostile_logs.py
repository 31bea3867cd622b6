"""No log, however garbled or long, crashes or stalls its readers."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from staffel.bundled import CONFIGS
from staffel.cluster.rank_command import RankCommand
from staffel.cluster.scheduler.rank_processes import SrunStep
from staffel.cluster.scheduler.slurm import state_in_log
from staffel.run.files.journal import tail
from staffel.supervise.diagnosis.logs import origins, reader
from staffel.supervise.diagnosis.logs.judge import Log, judge_logs
from staffel.supervise.diagnosis.logs.origins import JobLayout, Origin
from staffel.supervise.diagnosis.logs.signatures import Signatures

SIGNATURES = Signatures(yaml.load((CONFIGS / "log_signatures.yaml").read_bytes(), yaml.CSafeLoader))
EXAMPLES = yaml.load(Path(__file__).with_name("log_examples.yaml").read_bytes(), yaml.CSafeLoader)
LINES = [line.encode() for lines in EXAMPLES.values() for line in lines]
KNOWN = st.sampled_from(LINES)
SLURMS = st.sampled_from([line for line in LINES if b"srun" in line or b"***" in line])
NOISE = st.binary(max_size=20) | st.sampled_from([b"\r", b"\0", b"\x1b[", b"9" * 5000, "²٣".encode(), b" 3: ", b"-"])


def garbled(lines):
    """Return a strategy for logs whose lines are torn, as when two writers share a file."""
    torn = st.builds(lambda line, at, noise: line[:at] + noise + line[at:], lines, st.integers(0, 90), NOISE | lines)
    return st.lists(lines | torn | NOISE, max_size=8).map(b"\n".join)


def judged(content):
    Path("log").write_bytes(content)
    return judge_logs([Log(tail(Path("log"), 400))], SIGNATURES)


@pytest.mark.slow
@settings(max_examples=100)
@given(garbled(KNOWN))
def test_any_bytes_give_a_short_verdict_or_none_and_line_ends_change_nothing(content):
    verdict = judged(content)
    assert verdict is None or len(verdict.detail) < 1000
    assert judged(content.replace(b"\n", b"\r\n")) == verdict


@pytest.mark.slow
@settings(max_examples=50)
@given(garbled(SLURMS))
@example(b"srun: error: n1: task 0: Exited with exit code 1srun: Job step aborted")
@example(b"srun: error: n1: task " + b"9" * 5000 + b": Killed")
def test_any_bytes_from_srun_give_only_ranks_of_the_step(content):
    Path("said").write_bytes(content + b"\n")
    Path("srun.log").unlink(missing_ok=True)
    spec = SimpleNamespace(job=SimpleNamespace(ranks_per_node=4))
    attempt = SimpleNamespace(
        number=1,
        launch_log=Path("srun.log"),
        submission=SimpleNamespace(spec=lambda: spec),
        run=SimpleNamespace(path=Path.cwd(), rank_log=lambda *_: "rank.log"),
    )
    Path("srun").write_text("#!/bin/sh\nexec /bin/cat said\n")
    Path("srun").chmod(0o755)
    step = SrunStep(attempt, RankCommand(("./srun",)), {}, ["n2", "n1"], attempt.submission.spec().job.ranks_per_node)
    while not step.have_ended():
        time.sleep(0.001)
    assert all(0 <= each.rank < 8 and len(each.how) < 300 for each in step.exits())
    if state_in_log(content.decode(errors="replace")):
        assert b"job " in content.lower()


@pytest.mark.parametrize(
    "line",
    [
        "srun: error: n1: tasks " + "0-65000," * 400 + "0: Killed",
        "srun: error: Node failure on " + "n[0-255]x[0-255]," * 200 + "n",
        "Got completion from peer " + "a" * 3900,
    ],
    ids=["tasks", "hosts", "peer"],
)
def test_a_line_that_names_millions_is_read_at_once(line):
    start = time.process_time()
    verdict = judge_logs([Log([line] * 50)], SIGNATURES)
    assert time.process_time() - start < 1
    assert not (verdict and (verdict.culprits or verdict.ranks))


def test_writers_beyond_the_limit_are_forgotten_and_a_new_kind_of_line_is_not(monkeypatch):
    for module in (origins, reader):
        monkeypatch.setattr(module, "MAX_WRITERS", 10)
    lines = [f"n{number}: [rank{number}]: {EXAMPLES['peer-lost'][0]}" for number in range(100)]
    log_reader = reader.LogReader(0, Origin(), SIGNATURES, layout := JobLayout())
    findings = log_reader.read([*lines, EXAMPLES["gpu-ecc"][0]])
    assert (len(findings), findings[-1].signature.name, len(layout.hosts)) == (11, "gpu-ecc", 10)


def test_an_endless_line_is_no_end_of_a_job():
    start = time.process_time()
    assert state_in_log(("*** JOB 7 ON n1 CANCELLED AT " + "x DUE TO A" * 100) * 1000) is None
    assert time.process_time() - start < 1
