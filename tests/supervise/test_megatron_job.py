"""A job runs Staffel's own trainer from what the submission stores, without loading the trainer's schema."""

import subprocess

import pytest

from staffel.run import events
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.manifest import Manifest
from staffel.run.directory import Attempt
from staffel.supervise.attempt.timeouts import Timeouts
from staffel.workloads.megatron.job import MegatronWorkload

# Runs the supervisor as the script does, and lists its modules as it exits.
LISTING = "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules)); del sys.argv[0]; "
LISTING += "runpy.run_path(sys.argv[0] + '/__main__.py', run_name='__main__')"


@pytest.mark.slow
def test_a_whole_job_loads_nothing_of_the_trainers_spec(lab, tmp_path):
    run = lab.train("train.steps=5", f"checkpoint.archive={tmp_path}", "notify.command=true")
    submission = lab.freeze(run.path, "train.steps=6", accept_changes=True)
    script = submission.script.read_text()
    assert script.count('-u "$submission/code') == 1
    script = script.replace('-u "$submission/code', f'-u -c "{LISTING}" "$submission/code')
    loaded = subprocess.check_output(["bash", "-c", script], text=True).splitlines()[-1].split()
    assert submission.state().last(events.Ended).state == "finished"
    assert submission.state().has(events.Resumed)
    assert "staffel.workloads.megatron.job" in loaded
    forbidden = ("staffel.spec.schema.trainer", "staffel.spec.schema.lora", "staffel.plan", "staffel.models")
    assert not [name for name in loaded if name.startswith(forbidden)]


@pytest.fixture
def saved(lab):
    """Return a run's first submission, which has saved step 5, and its second."""
    first = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}")
    first.record(events.Ended(state="stopped", cause=None, detail=None))
    second = lab.freeze(first.run.path, "train.steps=11")
    (path := committed.checkpoint_path(first.run, 5)).mkdir()
    Manifest(5, False, first.number, 0, {}, [], {}, {}).write(path)
    return first, second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("section", "stored", "difference"),
    [
        ("optim", {"lr": 1.0}, None),
        ("model", {"layers": 2}, "model.layers: 2 -> 4"),
        ("lora", {"rank": 8}, "lora.rank: 8 -> unset"),
        ("megatron", {"add_qkv_bias": True}, "megatron.add_qkv_bias: True -> unset"),
    ],
)
def test_a_checkpoint_is_refused_only_for_a_key_that_cannot_change(saved, section, stored, difference):
    first, second = saved
    spec = first.read("spec")
    first.write("spec", spec | {section: spec[section] | stored})
    expected = difference and f"Step 5 was saved with another spec: {difference}  (cannot change)."
    assert MegatronWorkload(second).checkpoint_mismatch() == expected


def test_a_key_that_an_older_spec_lacks_has_its_default(saved):
    first, second = saved
    first.write("spec", {key: value for key, value in first.read("spec").items() if key not in ("workload", "lora")})
    assert MegatronWorkload(second).checkpoint_mismatch() is None


def test_a_save_is_guessed_until_one_is_measured_also_after_a_submit_by_an_older_staffel(saved):
    _, second = saved
    (second.path / "workload.json").unlink()
    assert 1 < MegatronWorkload(second).expected_save_seconds(measured=True) < 2
    for seconds in (90, 30, 50, 40):
        Attempt(second, 1).record(events.Saved(step=5, permanent=False, bytes=1, seconds=seconds))
    assert MegatronWorkload(second).expected_save_seconds(measured=True) == 50
    assert MegatronWorkload(second).expected_save_seconds(measured=False) < 2


def test_a_save_gets_half_an_hour_if_every_guess_is_lost(saved):
    for submission in saved:
        (submission.path / "workload.json").unlink()
    seconds = MegatronWorkload(saved[1]).expected_save_seconds(measured=True)
    assert Timeouts(saved[1].launch_spec(), seconds, None).seconds(["save"], 1.0) >= 1800
