import json
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import STAFFEL, series, staffel, staffel_json, wait_for

from staffel.cli.setup.bench import bench
from staffel.cli.setup.plan import plan
from staffel.experiments.bench_results import Bench, Performance, Variant
from staffel.experiments.bench_runs import BenchOptions, draft_bench
from staffel.run.directory import Run
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.supervise.job.outcome import Outcome


def answer(command, *arguments, status=0):
    result = CliRunner().invoke(command, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


@pytest.fixture
def recorded(lab, tmp_path):
    """An ended bench with given step times, of 768 tokens each. The first two steps are slow."""
    found = Bench(tmp_path / "bench", "small", True, False, [])
    for number, (ranks, seconds) in enumerate([(1, [9]), (2, [9, 9, 3, 4, 8]), (4, [9, 9, 2.5, 2.5, 2.5])], 1):
        submission = lab.freeze(lab.spec, f"run_dir={found.run(number).path}")
        for step, each in enumerate(seconds, 1):
            speed = {"step_seconds": each, "tokens_per_second": 768 / each, "mfu": 1 / each}
            use = {"tokens": 768 * step, "peak_memory_gib": step, "energy_joules": 768 * each}
            submission.run.metrics.append({"step": step, "attempt": 1, **speed, **use})
        (Outcome("finished") if ranks > 1 else Outcome("failed", "memory", "It ran out.")).record(submission)
        found.variants.append(Variant(number, [f"job.nodes={ranks}"], ranks, 24, Performance(1, 100 * ranks)))
    found.store()
    return found


@pytest.mark.slow
def test_figures_come_from_the_steps_after_the_warm_up_and_the_table_needs_no_matplotlib(recorded, monkeypatch):
    monkeypatch.setitem(sys.modules, "staffel.experiments.bench_plot", None)
    found = answer(bench, recorded.path)
    failed, two, four = found["variants"]
    assert (failed["state"], failed["detail"], found["plot"]) == ("failed", "It ran out.", None)
    assert two["measured"] == {
        **{"step_seconds": 4, "tokens_per_second": 192, "mfu": 0.25, "memory_gib": 5},
        **{"joules_per_token": 5, "scaling_efficiency": 1},
    }
    assert (four["measured"]["scaling_efficiency"], four["predicted"]["scaling_efficiency"]) == pytest.approx((0.8, 1))


@pytest.mark.slow
def test_the_default_variants_are_the_spec_and_the_planners_best(tmp_path):
    planned, found = answer(plan, "teuken7b", "--search"), answer(bench, "teuken7b", "--dry-run", "--top", 2)
    seconds = [each["predicted"]["step_seconds"] for each in found["variants"]]
    assert seconds == pytest.approx([each["step_seconds"] for each in (planned, *planned["layouts"][:2])], rel=1e-3)
    assert found["cost"]["planned_hours"] == pytest.approx(512 * 10 * sum(seconds) / 3600)
    assert list(tmp_path.iterdir()) == []


def test_weak_scaling_keeps_a_ranks_batch_and_what_cannot_run_says_why():
    found = answer(bench, "teuken7b", "--dry-run", "--nodes", "8,512", "--weak")["variants"]
    assert [(each["global_batch"], each["state"]) for each in found] == [(64, "planned"), (4096, "refused")]
    assert "largebooster" in found[1]["detail"]


def test_a_bench_does_not_advise_uploading_its_variants():
    result = CliRunner().invoke(bench, ["teuken7b", "wandb.project=p", "--dry-run", "--nodes", "128"])
    assert result.exit_code == 0 and "staffel sync" not in result.output


def test_a_variant_saves_nothing_tells_nobody_and_leaves_the_real_run_alone(lab, tmp_path):
    real = ("checkpoint.archive=archive", "notify.command=echo", "data.stage=scratch", "profile.tool=null")
    options = BenchOptions(["train.micro_batch=12"], None, False, 5)
    (temp_dir := tmp_path / "temp_dir").mkdir()
    spec = draft_bench(lab.spec, real, options, SubmitOptions(), temp_dir, dry_run=False).proposals[1].spec
    assert (spec.checkpoint.archive, spec.notify.command, spec.data.stage) == (None, None, "none")
    assert (spec.job.successors, spec.validation.every_steps, spec.optim.decay_steps) == (0, 0, 10)
    assert Path(spec.run_dir).parents[1] == tmp_path / "runs/small.benches"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--grid", "train.micro_bach=1,2"], "train.micro_batch"),
        (["--grid", "train.micro_batch"], "names no values"),
        (["--grid", "train.steps=5,6"], "sets train.steps itself"),
        (["--weak"], "several sizes"),
    ],
)
def test_a_bench_that_can_measure_nothing_is_refused(lab, arguments, said):
    assert said in answer(bench, lab.spec, *arguments, status=2)["error"]


@pytest.mark.slow
def test_a_local_bench_measures_what_it_can_and_says_why_not_the_rest(lab):
    grid = ("--grid", "train.micro_batch=5,12", "--grid", "job.setup=exit 1,true")
    found = staffel_json("bench", lab.spec, *grid, "--steps", 5)
    assert [each["state"] for each in found["variants"]] == ["refused", "refused", "failed", "finished"]
    run = Run(Path(found["bench_dir"], "4"))
    speed = statistics.median(series(run, "tokens_per_second")[2:])
    assert found["variants"][3]["measured"]["tokens_per_second"] == speed
    assert list(run.checkpoints.iterdir()) == series(run, "validation_loss") == []
    assert Path(found["plot"]).read_bytes().startswith(b"\x89PNG")
    assert staffel_json("status")["runs"] == []


@pytest.mark.long
def test_an_interrupted_local_bench_goes_on_with_the_variants_that_are_left(lab, tmp_path):
    command = [STAFFEL, "bench", lab.spec, "--grid", "train.micro_batch=6,12", "--steps=100"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        directory = wait_for(lambda: next(tmp_path.glob("runs/*/*/1/metrics.jsonl"), None)).parents[1]
        process.send_signal(signal.SIGINT)
    assert (process.returncode, Run(directory / "2").last_attempt()) == (130, 0)
    assert [each["state"] for each in staffel_json("bench", directory)["variants"]] == ["stopped", "finished"]
    assert "train.micro_batch=6  (stopped)" in staffel("bench", directory).stdout
