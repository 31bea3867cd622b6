from support import ROOT

from staffel.plan.checkpoint_cost import expected_save_seconds
from staffel.run.events import Saved
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.supervise.attempt.timeouts import Timeouts


def teuken(*overrides, saves=(), start_seconds=None):
    spec = load_spec(ROOT / "configs/teuken7b.yaml", overrides, Findings(dry_run=True))[0]
    return Timeouts(spec, expected_save_seconds(spec, saves), start_seconds)


def test_a_large_jobs_silent_start_is_no_hang_and_a_stuck_step_is_one_within_minutes():
    for phase in ("start", "checks", "load", "first step"):
        assert teuken().seconds([phase], 0) > 15 * 60
    assert 120 < teuken().seconds(["step"], 5) < 10 * 60


def test_timeouts_follow_what_was_measured():
    assert teuken().seconds(["step"], 600) > 3000
    assert teuken(saves=[Saved(step=1, permanent=False, bytes=1, seconds=900)]).seconds(["save"], 5) > 2700
    assert teuken(saves=[Saved(step=1, permanent=False, bytes=1, seconds=900)]).seconds(["step"], 5) < 600
    assert teuken(start_seconds=100).seconds(["start"], 5) < teuken().seconds(["start"], 5)


def test_hang_timeout_holds_for_steps_alone():
    timeouts = teuken("job.hang_timeout=20s")
    assert timeouts.seconds(["step"], 600) == 20
    assert min(timeouts.seconds(["step", phase], 5) for phase in ("validation", "save", "start")) > 300
    assert timeouts.seconds(["start"], 0, is_frozen=True) == 20
