"""Trains small runs through the real submit, supervisor and trainer. Only the start of the processes is replaced."""

import argparse
import itertools
import signal
import typing
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from staffel import api
from staffel.cluster.scheduler import interface
from staffel.data.tokenfile import write_token_file
from staffel.experiments.check_run import check_overrides
from staffel.run.events import Ended, Left
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.supervise.job import supervisor
from support.forking import ForkedRanks

# The vocabulary ends inside the first of two tensor ranks' halves, so that the second holds only padding. The width
# is no multiple of 64, so that megatron pads its buffers. Each layer gets a bucket.
SPEC = """
site: local
model: {{layers: 4, hidden: 48, ffn: 80, heads: 4, query_groups: 2, vocab: 120, seq: 32, init_std: 0.1}}
parallel: {{bucket_parameters: 1}}
train: {{steps: 10, global_batch: 24, micro_batch: 6, precision: fp32}}
optim: {{lr: 3e-3, min_lr: 3e-4, warmup_steps: 3, clip: 1.5}}
data:
  root: {root}
  sets: [{{name: code, path: code, weight: 3}}, {{name: prose, path: prose, weight: 1}}]
validation: {{every_steps: 5, batches: 2, split: 0.1}}
checkpoint: {{every_steps: 5, keep_last: 10}}
job: {{retries: 0}}
"""


def write_text_shard(prefix, text, document_length=200):
    ids = np.frombuffer(text.encode("ascii", "ignore"), np.uint8) % 120
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    return write_token_file(str(prefix), np.split(ids, range(document_length, len(ids), document_length)), 119)


class Lab:
    def __init__(self, root):

        self.root = root
        self.spec = root / "small.yaml"
        self.spec.write_text(SPEC.format(root=root))
        write_text_shard(root / "code/a", Path(argparse.__file__).read_text()[:60_000])
        write_text_shard(root / "code/b", Path(typing.__file__).read_text()[:40_000])
        write_text_shard(root / "prose", Path(mock.__file__).read_text()[:12_000])
        self._numbers = itertools.count()
        self._references = {}

    def new_run_dir(self):
        return self.root / f"run{next(self._numbers)}"

    def freeze(self, target, *overrides, check=None, is_trial=False, **consent):
        options = {"starts_job": False, "is_trial": is_trial or bool(check), "files": {"check": check}}
        proposal = api.submit(str(target), overrides, SubmitOptions(**consent), **options).proposal
        assert not proposal.status_if_no_job_needed
        return proposal.submission.claimed()

    def train(self, *overrides, ends="finished", rank_fault=None):
        return self.supervise(self.freeze(self.spec, f"run_dir={self.new_run_dir()}", *overrides), ends, rank_fault)

    def check(self, *overrides, rank_fault=None):
        overrides = (f"run_dir={self.new_run_dir()}", *overrides)
        shrunk = check_overrides(load_spec(self.spec, overrides, Findings())[0], 2)
        submission = self.freeze(self.spec, *overrides, *shrunk, check={"nodes": 1, "refusal": None})
        self.supervise(submission, "finished", rank_fault)
        return submission

    def resume(self, run, *overrides, ends="finished", rank_fault=None, **consent):
        return self.supervise(self.freeze(run.path, *overrides, **consent), ends, rank_fault)

    def reference(self, *overrides):
        """An undisturbed run that tests share, and must not change."""
        if overrides not in self._references:
            self._references[overrides] = self.train(*overrides)
        return self._references[overrides]

    def supervise(self, submission, ends="finished", rank_fault=None):
        forked = mock.patch.object(interface, "ChildProcesses", partial(ForkedRanks, rank_fault))
        with forked, mock.patch.object(signal, "signal"):
            supervisor.supervise(submission, [], {})
        run = submission.run
        logs = "".join(path.read_text()[-3000:] for path in sorted(run.attempt_path(run.last_attempt()).glob("*.log")))
        last = submission.state().last(Ended, Left)
        assert (last.state if isinstance(last, Ended) else "left") == ends, logs
        return run


def layout(ranks=1, **parallel):
    """With two micro-batches a step, or four in a pipeline. More would only cost time."""
    stages = parallel.get("pipeline", 1)
    replicas = ranks // (stages * parallel.get("tensor", 1) * parallel.get("context", 1))
    sizes = (f"job.ranks_per_node={ranks}", f"train.micro_batch={(12 if stages == 1 else 6) // replicas}")
    return (*sizes, *(f"parallel.{key}={value}" for key, value in parallel.items()))
