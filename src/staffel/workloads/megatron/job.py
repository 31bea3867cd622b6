"""Staffel's own trainer as a `Workload`. Its ranks report through the run's events, metrics and checkpoints.

A job does not load the trainer's schema, or the plug-ins that it may name. So this module reads the spec as it is
stored, and takes what follows from the schema from the file that `job_facts` fills at submit.
"""

import math
import subprocess
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import staffel
from staffel.errors import StorageError
from staffel.run import events
from staffel.run.checkpoints import committed
from staffel.run.directory import Attempt, Run, Submission
from staffel.spec.schema.keys import FIXED, leaves
from staffel.system.walk import remove_trees
from staffel.workloads.contract import AttemptProgress, ReplicaLayout, Workload

_UNKNOWN_SAVE_SECONDS = 360.0
# This program loads the trainer's schema, and so runs in a process of its own.
_BRANCH_PROGRAM = "staffel.workloads.megatron.trunks.parent_checkpoint"


class MegatronWorkload(Workload):
    @cached_property
    def _spec(self) -> dict[str, Any]:
        return _stored_keys(self.submission)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        """The newest stored `job_facts`. An older Staffel's submit stores none, but may keep this frozen code."""
        newest_first = map(self.submission.run.submission, range(self.submission.number, 0, -1))
        stored = (submission.read("workload") for submission in newest_first if submission.has("workload"))
        # If all are purged, guess a long save time, or the first save would be killed as a hang.
        return next(stored, {"save_seconds": _UNKNOWN_SAVE_SECONDS, "fixed_keys": {}})

    @property
    def steps(self) -> int:
        return self._spec["train.steps"]

    def progress(self, attempt: int | None) -> AttemptProgress:
        state, lines = self.submission.run.state(), self.submission.run.metric_history().recent()
        own = state.of_attempt(attempt or 0)
        steps = [line["step"] for line in lines if line["attempt"] == attempt]
        saved = [save.step for save in state.all(events.Saved)]
        return AttemptProgress(
            step=(steps or saved or [0])[-1],
            saved_step=max((save.step for save in own.all(events.Saved)), default=None),
            is_rollback=own.has(events.Rollback),
        )

    def newest_checkpoint_step(self) -> int:
        newest = committed.newest(self.submission.run)
        return newest.step if newest else 0

    def checkpoint_mismatch(self) -> str | None:
        run = self.submission.run
        # A purge may have deleted the spec that the checkpoint was saved with.
        with suppress(OSError, StorageError):
            if checkpoint := committed.newest(run):
                saved_with = _stored_keys(run.submission(checkpoint.manifest.submission))
                for key, default in self._facts["fixed_keys"].items():
                    old, new = saved_with.get(key, default), self._spec.get(key, default)
                    if old != new:
                        change = " -> ".join("unset" if value is None else str(value) for value in (old, new))
                        return f"Step {checkpoint.step} was saved with another spec: {key}: {change}  ({FIXED.value})."
        return None

    def take_over_branch_point(self, parent: Run, step: int) -> None:
        arguments = [str(self.submission.path.absolute()), str(parent.path.absolute()), str(step)]
        command, code = [sys.executable, "-B", "-S", "-m", _BRANCH_PROGRAM], Path(staffel.__file__).parents[1]
        done = subprocess.run([*command, *arguments], cwd=code, capture_output=True, text=True, errors="replace")
        if done.returncode:
            reason = "".join(done.stderr.strip().splitlines()[-1:]) or f"The copy ended with status {done.returncode}."
            name = self.submission.run.path.name
            raise StorageError(f"{name} could not take over step {step:,} of {parent.path.name}. {reason}")

    def keep_final_checkpoint(self) -> None:
        # If the run was shortened to end at this checkpoint, the trainer did not save it as the final one.
        if last := committed.newest(self.submission.run):
            committed.make_permanent(last, keeps_optimizer=False)

    def discard_unfinished_save(self, attempt: Attempt) -> None:
        remove_trees([committed.draft_path(attempt, 0).parent])

    def expected_save_seconds(self, *, measured: bool) -> float:
        seconds = self.submission.state().save_seconds if measured else None
        return self._facts["save_seconds"] if seconds is None else seconds

    def self_test_tasks(self, attempt: Attempt) -> list[str]:
        if not self.submission.is_check:
            return []
        kernels = attempt.state().all(events.Initialised)[-1].kernels
        return ["replay"] if kernels == "torch" else ["replay", "compare_kernels"]

    def files_to_probe(self) -> list[str]:
        # Staged data is checked, and repaired, after the node checks.
        datasets = self.submission.read("data") if self._spec["data.stage"] == "none" else []
        prefixes = [shard["file"]["prefix"] for dataset in datasets for shard in dataset["shards"][:1]]
        return list({Path(prefix).parent: f"{prefix}.bin" for prefix in prefixes}.values())

    @property
    def stages_to_nodes(self) -> bool:
        return self._spec["data.stage"] == "node"

    @property
    def replica_layout(self) -> ReplicaLayout:
        # A tensor and context group has consecutive ranks, and so has an expert group, which older specs do not name.
        # megatron puts a pipeline's stages a whole stage apart.
        spec = self._spec
        group_ranks = math.lcm(spec["parallel.tensor"] * spec["parallel.context"], spec.get("parallel.expert", 1))
        return ReplicaLayout(group_ranks, spec["parallel.pipeline"])

    @property
    def max_rollbacks(self) -> int:
        return self._spec["spikes.max_rollbacks"]


def _stored_keys(submission: Submission) -> dict[str, Any]:
    """Return a submission's stored spec values by dotted key. Keys newer than the submission are missing."""
    return {".".join(path): value for path, value in leaves(submission.read("spec"))}
