import collections
import math
import random
import subprocess
import sys

import pytest
from support import ROOT, staffel
from support.planning import load_plan, load_plan_spec

from staffel.plan.failures import DAY, Delays, automatic_interval_seconds, forecast_run, seconds_between_failures
from staffel.plan.track_record import SaveCost, TrackRecord

WRITE, NOTICE, VALIDATION = 90, 200, 5
RECORD = TrackRecord(saves=(SaveCost(1, None, WRITE),), notice_seconds=NOTICE, validation_steps=VALIDATION)
DELAYS = Delays(save=30, restart=600, queue=7200, record=RECORD)
INSTANT = TrackRecord(saves=(SaveCost(1, 0, 0),), validation_steps=0)
ORDINARY_SLURM = "site.node_failure_kills_job=false"


def simulated(spec, interval, spares, job_seconds):
    """Play a run of one-second steps, failure by failure. Return its days, its jobs, and its seconds in jobs by use."""
    chance, between = random.Random(1), seconds_between_failures(spec)
    trains = spec.validation.every_steps / (spec.validation.every_steps + VALIDATION)
    spent, jobs = collections.Counter(), 0
    while spent["training"] < spec.train.steps:
        jobs, left, job_end = jobs + 1, spares, spent.total() + job_seconds - WRITE
        spent["starts"] += DELAYS.restart
        while left >= 0 and (room := job_end - spent.total() - DELAYS.save) > 1:
            work, failure = min(interval, room), chance.expovariate(1 / between)
            if failure < work + DELAYS.save:
                spent.update(
                    lost_work=failure + WRITE - DELAYS.save, noticing=NOTICE, starts=DELAYS.restart * (left > 0)
                )
                left -= 1
            else:
                spent.update(training=work * trains, validation=work * (1 - trains), saves=DELAYS.save)
        spent["saves"] += (WRITE - DELAYS.save) * (left >= 0)
    days = (spent.total() + jobs * DELAYS.queue) / DAY
    spent["spares"] = spent.total() * spares / spec.job.nodes
    return days, jobs, spent


@pytest.mark.parametrize(
    ("nodes", "interval", "spares"), [(128, 900, 0), (128, 20_000, 1), (1024, 900, 0), (1024, 900, 6)]
)
@pytest.mark.slow
def test_days_jobs_and_shares_are_those_of_a_simulated_run(nodes, interval, spares):
    spec = load_plan_spec(f"job.nodes={nodes} train.steps=60M {ORDINARY_SLURM}")
    days, jobs, spent = simulated(spec, interval, spares, DAY)
    found = forecast_run(spec, 1, DAY, DELAYS, interval, spares)
    assert found.days == pytest.approx(days, rel=0.02)
    assert found.jobs == pytest.approx(jobs, rel=0.04)
    assert found.training_share == pytest.approx(60e6 / DAY / days, rel=0.02)
    shares = {name: seconds / spent.total() for name, seconds in spent.items()}
    assert vars(found.allocated) == pytest.approx(shares, rel=0.12)
    assert found.allocated.training == pytest.approx(shares["training"], abs=0.01)


@pytest.mark.parametrize("blocked", [2, 30, 300])
def test_saving_more_or_less_often_than_the_best_interval_takes_longer(blocked):
    spec = load_plan_spec()
    spec.site.failures_per_1000_node_days *= 10
    best = automatic_interval_seconds(spec, Delays(save=blocked))
    shorter, ours, longer = (
        forecast_run(spec, 3, math.inf, Delays(save=blocked), best * it, 0).days for it in (0.9, 1, 1.1)
    )
    assert ours < min(shorter, longer)


def test_spares_pay_only_where_failures_and_a_queue_meet():
    large = load_plan(f"job.nodes=512 {ORDINARY_SLURM}")
    sound = load_plan(f"job.nodes=512 {ORDINARY_SLURM} site.failures_per_1000_node_days=0")
    assert large.at_best().spare_nodes >= 2
    assert large.at_best().days < large.expected().days
    assert large.at_best(Delays(queue=0)).spare_nodes == sound.at_best().spare_nodes == 0
    assert sound.expected(Delays(restart=0, queue=0, record=INSTANT)).days == pytest.approx(sound.days)
    assert sound.expected(Delays(restart=0, record=INSTANT)).jobs == math.ceil(sound.days)


@pytest.mark.parametrize("site", ["juwels-booster", "jupiter-booster"])
def test_spares_only_cost_where_a_nodes_death_kills_the_job(site):
    plan = load_plan(f"site={site} job.nodes=256")
    assert (
        plan.at_best().spare_nodes == 0 < load_plan(f"site={site} job.nodes=256 {ORDINARY_SLURM}").at_best().spare_nodes
    )
    without, with_four = (forecast_run(plan.spec, 1, DAY, DELAYS, 900, spares) for spares in (0, 4))
    assert (with_four.days, with_four.jobs) == (without.days, without.jobs)
    assert with_four.gpu_hours == pytest.approx(without.gpu_hours * 260 / 256)


@pytest.mark.slow
def test_the_plan_says_where_no_spare_can_replace_a_dead_node():
    assert "a node's death kills the job" in staffel("plan", "teuken7b").stdout
    assert "a node's death" not in staffel("plan", "teuken7b", "--gpu=h100").stdout


def test_a_rank_can_work_out_the_interval_with_the_standard_library_alone():
    code = "import staffel.plan.failures, sys; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=ROOT / "src", text=True)
    assert set(imported.split()) - sys.stdlib_module_names == {"staffel", "__main__"}
