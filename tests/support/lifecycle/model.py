"""Tracks what the state machine knows of each directory without asking Staffel, and checks four invariants."""

import copy
import json
import operator
from contextlib import suppress
from dataclasses import dataclass, field

from staffel.errors import StaffelError
from staffel.run.directory import Run
from support.lifecycle.training import WEIGHTS


@dataclass
class Model:
    family: object  # A copy, and a run that came back from its archive, have that of their original.
    lineages: set = field(default_factory=set)  # Of the weights that it may go on from.
    accepted_data: list = field(default_factory=list)  # What a person has allowed it to turn to.
    in_force: dict = field(default_factory=dict)  # By key, the number and the value of the last change that exited 0.
    permanent: set = field(default_factory=set)  # The content of each permanent checkpoint.
    writer: object = None
    has_saved: bool = False
    has_lost_a_file: bool = False

    def copied(self):
        own = {name: copy.copy(getattr(self, name)) for name in ("lineages", "accepted_data", "in_force", "permanent")}
        return Model(**vars(self) | own)

    def check_write(self, job):
        assert job.family is self.family, f"One writer: job {job.id} writes into another run."
        assert self.writer in (job.id, None), f"One writer: job {job.id} writes after job {self.writer} has started."

    def check_start(self, job, described, read, found, lineage):
        self.writer = job.id
        self.check_write(job)
        assert read == described["data"], f"Described: the spec names {described['data']}, and {read} is read."
        if found is None:
            assert not self.has_saved, "Described: a run that has saved starts from step 0."
            self.lineages.add(lineage)
            return
        assert found["lineage"] in self.lineages, "Described: the run goes on from another run's weights."
        assert found["seed"] == described["seed"], "Described: the run goes on with another seed."
        assert described["data"] in (found["data"], *self.accepted_data), "Described: the data has changed unasked."

    def check_permanent(self, path):
        found = weights_in(path)
        assert self.permanent <= found.keys(), f"Permanent: a checkpoint of {path} has vanished."
        self.permanent |= {weights for weights, is_permanent in found.items() if is_permanent}

    def check_in_force(self, spec):
        for key, (_, value) in self.in_force.items():
            assert operator.attrgetter(key)(spec) == value, f"In force: {key}={value} exited 0, and is undone."


def weights_in(path):
    """Return whether each checkpoint is permanent, by its content. Those that are set aside count too."""
    found = {}
    for file in [*path.glob(f"checkpoints/step_*/{WEIGHTS}"), *path.glob(f"checkpoints/set-aside/*/{WEIGHTS}")]:
        manifest = file.with_name("manifest.json")
        is_permanent = manifest.exists() and json.loads(manifest.read_text())["permanent"]
        found[file.read_text()] = found.get(file.read_text()) or is_permanent
    return found


def stored_spec(path):
    """Return the run's newest spec, or None if the run has lost it."""
    with suppress(OSError, StaffelError):
        return Run(path).require_submission().spec()
    return None
