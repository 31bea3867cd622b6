"""One rank of the full-size Teuken on the meta device, with a run directory of its own. Use it `in_own_process`."""

import dataclasses

from staffel.run.heartbeat import Heartbeat, HeartbeatFiles
from staffel.train.trainer import Trainer
from staffel.train.world import Rank
from support.probes import META, without_a_host


def submission_of(lab, spec):
    """Freeze a run on the lab's data, and put this spec in the place of the lab's."""
    submission = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}")
    submission.write("spec", dataclasses.asdict(dataclasses.replace(spec, data=submission.spec().data)))
    return submission


def pretended_rank(submission, rank):
    """Return the rank, its trainer and its datasets."""
    spec, datasets, _ = without_a_host(submission, rank)
    attempt = submission.run.begin_attempt(submission)
    # A real rank's heartbeat is in its node's memory.
    heartbeat = Heartbeat(HeartbeatFiles(submission.run.path.with_name("heartbeats"), rank))
    return Rank(rank, spec.ranks, META, attempt, spec, heartbeat), Trainer(spec, "torch", META), datasets
