"""The flagship spec, shrunk only by overrides, moves from four nodes to one rank after a crash."""

import pytest
from support import ROOT, events, largest_gap, series, staffel, wait_for
from support.texts import sections, write_jsonl

from staffel.run.directory import Run

pytestmark = pytest.mark.slow
SHRUNK = (
    "model={layers: 4, hidden: 64, ffn: 128, heads: 4, vocab: 257, seq: 32}",
    *("train.global_batch=4", "train.steps=20", "train.precision=fp32", "optim.warmup_steps=3", "optim.lr=5e-3"),
    *("validation.batches=1", "validation.split=0.1", "checkpoint.every_steps=5", "job.retries=0", "job.successors=0"),
)
ONE_RANK = ("job.nodes=1", "job.ranks_per_node=1", "parallel.tensor=1", "parallel.pipeline=1")


def test_it_is_killed_after_a_routine_save_at_tp2_pp2_and_resumes_on_one_rank(
    cluster, lab, manuals, tmp_path, record_property
):
    write_jsonl("text.jsonl", sections(manuals[1])[:100])
    staffel("tokenize", "text.jsonl", "--tokenizer", "bytes", "--output", tmp_path / "tokens/english")
    shrunk = (*SHRUNK, f"data.root={tmp_path}/tokens", "data.sets=[english]")
    run = Run(tmp_path / "run")
    (pause := tmp_path / "pause_seconds").write_text("0.5")
    slowed = (f"env.PYTHONPATH={ROOT}/tests/support/planted", f"env.PLANTED={tmp_path}")
    spread = ("job.nodes=4", "job.ranks_per_node=1", f"run_dir={run.path}", "env.OMP_NUM_THREADS=1")
    job_id = cluster.json("submit", "configs/teuken7b.yaml", *shrunk, *spread, *slowed)["job_id"]

    wait_for(lambda: events(run, "saved") or events(run, "ended"), 200)
    parallel, ranks = run.require_submission().spec().parallel, cluster.json("status", run.path)["ranks"]
    assert (parallel.tensor, parallel.pipeline, len({rank["host"] for rank in ranks})) == (2, 2, 4)
    on_its_node = ("srun", f"--jobid={job_id}", "--overlap", "-N1", "-n1", "-w", ranks[0]["host"])
    cluster.run(*on_its_node, "bash", "-c", f"kill -KILL {ranks[0]['pid']}")
    assert wait_for(lambda: events(run, "ended"))[0]["state"] == "failed"
    wait_for(lambda: not cluster.jobs())

    pause.unlink()
    assert cluster.json("submit", run.path, *ONE_RANK, "--wait")["state"] == "finished"
    assert events(run, "resumed")[0]["step"] in (5, 10, 15)
    local = ("site=local", f"run_dir={lab.new_run_dir()}", *ONE_RANK)
    undisturbed = lab.supervise(lab.freeze(ROOT / "configs/teuken7b.yaml", *shrunk, *local))
    record_property("largest_gap", gap := largest_gap(series(run), series(undisturbed)))
    assert gap < 1e-5
    assert series(run)[-1] < series(run)[0] - 1
