"""Damaged runs, damaged logs and awkward surroundings end in a message."""

import gzip
import json
import os
import re
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STAFFEL
from support.synthetic_run import DAY, SyntheticRun, command, lost_peer_traceback, path_with_squeue

from staffel.cli.display.output import Command
from staffel.cli.main import staffel
from staffel.errors import InputError
from staffel.report import diagnose

COMMANDS = [
    *("status", "logs", "report", "diagnose", "save --step 500", "stop --json"),
    *("sync --tensorboard tb", "submit --dry-run"),
]
FAILURE = "srun: error: Node failure on node002"
NOISE = st.sampled_from(
    [
        b"\0" * 50,
        b"\xff\xc3",
        b"\x1b[31m",
        b"\x1b]0;title\x07",
        b"\xc2\x9b2J",
        b"\r",
        b"\xef\xbb\xbf",
        b"{}",
        b"x" * 20_000,
    ]
)


@pytest.fixture
def make_run(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with_squeue(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "disabled")

    def made(name="big"):
        (it := SyntheticRun(lab, tmp_path / name)).start_job(DAY).train(range(1, 11)).save(10)
        return it

    return made


def said(words, run):
    """Whatever the exit status. A traceback raises."""
    return CliRunner().invoke(staffel, [*words.split(), str(run)], catch_exceptions=False).output


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("run.json", None, "has lost its run.json"),
        ("run.json", "\0\0", "run.json is damaged"),
        ("submissions", None, "has lost submissions/"),
        ("submissions/1/spec.json", None, "spec.json: The file is missing. Put it back"),
        ("submissions/1/spec.json", '{"name": "bi', "spec.json is damaged: it is not JSON. Put it back"),
        ("submissions/1/spec.json", "[]", "spec.json is damaged"),
        ("submissions/1/spec.json", '{"name": "big", "site": {}}', "spec.json is damaged"),
    ],
)
def test_each_command_names_the_damage_and_the_other_runs_are_still_listed(make_run, name, content, words):
    path = make_run().run.path / name
    make_run("sound")
    if content is None:
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    else:
        path.write_text(content)
    assert [each for each in COMMANDS if words not in said(each, "big")] == []
    assert "sound  running" in command("status")
    assert command("status", "--check", status=1).startswith("big: [")


def test_a_sound_run_has_no_damage_and_a_damaged_manifest_or_event_is_told(make_run):
    it = make_run()
    it.fail(5, "hang", "It hung.")
    assert "damaged" not in command("status", "big")
    (it.save(20) / "manifest.json").write_text("[]")
    assert "step_0000020 is damaged" in command("status", "big")
    line = len(it.run.events.read()) + 1
    it.record(0, "ended", state="failed")
    assert f"events.jsonl is damaged in line {line}, in `ended`: cause is missing" in command("status", "big", status=1)
    assert "big is left out" in command("status")


def test_a_run_that_has_lost_its_submissions_is_not_begun_again(lab, tmp_path):
    shutil.rmtree(lab.freeze(lab.spec, f"run_dir={tmp_path}/run").path.parent)
    with pytest.raises(InputError, match="has lost submissions/"):
        lab.freeze(lab.spec, f"run_dir={tmp_path}/run")


def test_lines_of_other_programs_change_nothing(make_run):
    it = make_run()
    before = json.loads(command("status", "big", "--json"))
    for path in (it.run.events.path, it.run.metrics.path, Path(os.environ["XDG_STATE_HOME"], "staffel/runs.jsonl")):
        with path.open("a") as file:
            file.write('{"step": 5, "mmlu": 0.3}\n[1]\n')
    after = json.loads(command("status", "--json"))["runs"][0]
    assert after | {"finish_time": 0} == before | {"finish_time": 0}


@pytest.mark.parametrize(
    ("mistake", "words"),
    [(lambda: Path("~no-such-user/x").expanduser(), "Set HOME"), (lambda: "a\udcff".encode(), "names in UTF-8")],
)
def test_what_pathlib_or_a_codec_refuses_is_a_refusal(mistake, words):
    done = CliRunner().invoke(Command("any", callback=mistake), catch_exceptions=False)
    assert (done.exit_code, words in done.output) == (2, True)


def test_a_bug_keeps_its_traceback_where_the_run_is_sound(make_run):
    @click.command(cls=Command)
    @click.argument("run")
    def buggy(run):
        raise KeyError(run)

    assert isinstance(CliRunner().invoke(buggy, [str(make_run().run.path)]).exception, KeyError)


@pytest.mark.slow
def test_any_noise_in_the_logs_hides_no_failure_and_never_reaches_the_terminal(make_run):
    it = make_run()

    @settings(max_examples=12)
    @given(st.lists(NOISE, max_size=4), st.lists(NOISE, max_size=4), st.sampled_from([b"\n", b"\r\n", b"\0\0"]))
    def check(before, after, end):
        for rank in (0, 1):
            lines = [
                b"".join(before),
                lost_peer_traceback(rank).encode(),
                FAILURE.encode() + b" " + b"".join(after),
                b"",
            ]
            it.run.rank_log(1, rank).write_bytes(end.join(lines))
        shown, verdict = command("logs", "big"), command("diagnose", it.run.rank_log(1, 0))
        assert "traceback from 2 ranks" in shown
        assert "hardware" in verdict
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", shown + verdict)
        assert max(map(len, shown.split("\n"))) < 11_000

    check()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: gzip.compress(text.encode()) + b"junk",
        lambda text: gzip.compress(text.encode()) + gzip.compress(b"more")[:10] + b"\xff" * 20,
    ],
    ids=["windows", "appended", "damaged"],
)
def test_a_packed_log_is_read_as_far_as_it_goes(saved):
    Path("rank-0.log").write_bytes(saved(f"{FAILURE}\n"))
    Path("ranks.json").write_text("[1]")
    assert "node002" in command("diagnose", "rank-0.log")


def test_diagnose_reads_only_the_ends_of_an_endless_line_and_no_device(monkeypatch):
    monkeypatch.setattr(diagnose, "_LINE_END_CHARACTERS", 1 << 12)
    Path("log").write_bytes(b"x" * (1 << 23) + b"\0" + FAILURE.encode())
    tracemalloc.start()
    try:
        assert sum(map(len, diagnose._lines(Path("log")))) <= 1 << 13
        assert tracemalloc.get_traced_memory()[1] < 1 << 18
    finally:
        tracemalloc.stop()
    assert "node002" in command("diagnose", "log")
    assert "is a device" in command("diagnose", os.devnull, status=2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ('mkdir gone; cd gone; rmdir ../gone; "$0" status', "The current directory has been deleted"),
        ('"$0" status big --json > /dev/full', "No space left"),
        ('"$0" stop big >&- && "$0" status --check 2>&- >&-; echo status $?', "status 0"),
        ('PYTHONIOENCODING=latin-1 "$0" report big -o 語/r.html', r"no directory \u8a9e"),
    ],
)
def test_awkward_surroundings_end_in_no_traceback(make_run, script, words):
    make_run()
    done = subprocess.run(["bash", "-c", script, STAFFEL], capture_output=True, text=True, check=False)
    assert words in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
