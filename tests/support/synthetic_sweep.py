"""Makes a sweep of synthetic runs. `path_with_squeue` on its directory stands in for Slurm."""

import dataclasses
import time

from staffel.run.identity import Identity, new_id
from staffel.run.sweep import TURN_FILE, Member, Sweep, Turn
from support.synthetic_run import SyntheticRun


class SyntheticSweep:
    def __init__(self, lab, path, steps=100):
        self._lab, self._steps, self.path = lab, steps, path
        self.record = Sweep(path, str(lab.spec), ["optim.lr"], max_jobs=2)

    def add(self, name, parent=None, branch_step=None, **changes):
        """Add a run that waits for its turn, with a learning rate of its own."""
        members = self.record.members
        members.append(Member(name, [f"optim.lr={len(members) + 1}e-4"], parent=parent, branch_step=branch_step))
        self.record.write()
        it = SyntheticRun(self._lab, self.path / name, train__steps=self._steps, **changes)
        it.submission.write(TURN_FILE, dataclasses.asdict(Turn({})))
        identity = Identity(new_id(), new_id(), str(it.run.path), time.time(), [])
        it.submission.write("identity", dataclasses.asdict(identity))
        return it
