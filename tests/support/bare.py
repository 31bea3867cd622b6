"""Runs the real supervisor and trainer where only torch and megatron-core are installed, and so without `submit`."""

import dataclasses
import os
import subprocess
import sys

import numpy as np

from staffel.cluster.environment import exports
from staffel.cluster.pinning import plan_pinning
from staffel.data.corpus import Shard, TokenSet
from staffel.data.tokenfile import write_token_file
from staffel.run.directory import Run
from staffel.spec.schema import Checkpoint, Job, Model, Optim, Parallel, Spec, Train, Validation
from staffel.spec.site import Node, Site
from support import ROOT, wait_for

TEUKEN = Model(layers=32, hidden=4096, ffn=13440, heads=32, query_groups=2, head_dim=128, vocab=250680, seq=4096)
NARROW_TEUKEN = Model(layers=32, hidden=256, ffn=840, heads=8, query_groups=2, head_dim=32, vocab=15680, seq=256)
_SUPERVISE = "import sys, pathlib, staffel.run.directory as d, staffel.supervise.job as j; "
_SUPERVISE += "sys.exit(j.supervise(d.Submission(pathlib.Path(sys.argv[1])), sys.argv[2:], {}))"


def local_spec(model, *, on_gpu, stages=1, **train):
    """With the `torch` kernels, eight micro-batches of one, and on the CPU one core a rank."""
    defaults = {"steps": 1000, "global_batch": 8, "precision": "bf16" if on_gpu else "fp32", "kernels": "torch"}
    node = Node(cores=len(os.sched_getaffinity(0)) if on_gpu else stages, gpus=stages * on_gpu)
    return Spec(
        name="bare",
        site=Site(name="local", scheduler="local", node=node),
        model=model,
        parallel=Parallel(pipeline=stages),
        train=Train(**defaults | train),
        optim=Optim(decay_steps=1000),
        validation=Validation(every_steps=0),
        job=Job(ranks_per_node=stages, retries=0),
        checkpoint=Checkpoint(every_steps=0),
    )


def pins_of(spec):
    pins, cores = plan_pinning(spec), sorted(os.sched_getaffinity(0))
    if spec.on_gpus:
        return pins
    return [dataclasses.replace(pin, cores=[cores[pin.local_rank % len(cores)]], core_count=1) for pin in pins]


def environment_of(spec):
    exported = {each.name: each.value for each in exports(spec, pins_of(spec)) if each.value is not None}
    return os.environ | exported | {"PYTHONPATH": f"{ROOT}/src:{ROOT}/tests:{os.environ.get('PYTHONPATH', '')}"}


def train(spec, directory, until):
    """Starts or continues a run, and kills it once `until(run)` holds. That spares the last save."""
    (run := Run(directory.resolve())).create()
    (submission := run.submission(getattr(run.last_submission(), "number", 0) + 1)).path.mkdir()
    submission.code.symlink_to(ROOT / "src")
    # Zipf's law, so that there is something to learn.
    ids = np.random.default_rng(0).zipf(1.2, 200 * spec.model.seq) % spec.model.vocab
    file = write_token_file(str(run.path / "tokens"), [ids], spec.model.vocab - 1)
    data = [dataclasses.asdict(TokenSet("tokens", 1.0, [Shard(file, file.tokens, file.tokens)]))]
    pinning = [dataclasses.asdict(pin) for pin in pins_of(spec)]
    for name, content in {"spec": dataclasses.asdict(spec), "data": data, "pinning": pinning, "signatures": []}.items():
        submission.write(name, content)
    rank = ["bash", ROOT / "launch/rank.sh", submission.path, sys.executable, "-u", "-m", "staffel.train"]
    command = [sys.executable, "-c", _SUPERVISE, submission.path, *rank, submission.path]
    with subprocess.Popen(command, env=environment_of(spec), stdout=subprocess.DEVNULL) as supervisor:
        try:
            wait_for(lambda: until(run) or supervisor.poll() is not None, 600, pause_seconds=0.5)
        finally:
            supervisor.terminate()
    assert until(run), run.rank_log(run.last_attempt(), 0).read_text()[-3000:]
    return run


def has_done(steps):
    return lambda run: any(line["step"] >= steps for line in run.metrics.read())
