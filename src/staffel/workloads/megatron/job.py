"""Staffel's own trainer as a `Workload`. Its ranks report through the run's events, metrics and checkpoints."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from staffel.errors import StorageError
from staffel.plan.checkpoint_cost import expected_save_seconds
from staffel.run.checkpoints import committed
from staffel.run.directory import Attempt
from staffel.spec.changes import spec_changes
from staffel.spec.schema.keys import OnChange
from staffel.spec.schema.trainer import Spec
from staffel.workloads.contract import Ending, Progress, ReplicaLayout, Workload

# Of several that one attempt has recorded, the first counts.
_ENDING_EVENTS: tuple[Literal["finished", "stopped", "rollback", "yielded", "paused"], ...] = (
    "finished",
    "stopped",
    "rollback",
    "yielded",
    "paused",
)


class MegatronWorkload(Workload):
    @cached_property
    def _spec(self) -> Spec:
        return self.submission.spec()

    def command(self, python: str) -> list[str]:
        return [python, "-B", "-u", "-m", "staffel.train", str(self.submission.path)]

    @property
    def steps(self) -> int:
        return self._spec.train.steps

    def progress(self, attempt: int | None) -> Progress:
        events = self.submission.run.events.read()
        own = [event for event in events if attempt and event.get("attempt") == attempt]
        steps = [line["step"] for line in self.submission.run.metrics.recent() if line["attempt"] == attempt]
        saved = [event["step"] for event in events if event["event"] == "saved"]
        return Progress(
            step=(steps or saved or [0])[-1],
            saved_step=max((event["step"] for event in own if event["event"] == "saved"), default=None),
            is_rollback=any(event["event"] == "rollback" for event in own),
        )

    def last_step(self) -> int:
        lines = self.submission.run.metrics.recent()
        return lines[-1]["step"] if lines else 0

    def request_stop(self, attempt: Attempt, by_epoch_seconds: float) -> None:
        # The ranks poll this file, as they do the run's stop file and the submission's yield file.
        attempt.set_deadline(by_epoch_seconds)

    def newest_checkpoint_step(self) -> int:
        newest = committed.newest(self.submission.run)
        return newest.step if newest else 0

    def outcome(self, attempt: Attempt) -> Ending | None:
        # The trainer's own word counts, and exit statuses do not: a finished run may fail in its teardown, and
        # Slurm 22.05's srun exits with 0 when it could not even start the ranks.
        events = {event["event"]: event for event in attempt.events()}
        kind = next((kind for kind in _ENDING_EVENTS if kind in events), None)
        if kind == "paused" and events[kind]["by_signal"]:
            return Ending("signalled")
        return Ending(kind, events[kind].get("detail", "")) if kind else None

    def checkpoint_mismatch(self) -> str | None:
        run = self.submission.run
        # A purge may have taken the spec that saved it.
        with suppress(OSError, StorageError):
            if checkpoint := committed.newest(run):
                saved_with = run.submission(checkpoint.manifest.submission).spec()
                fixed = [change for change in spec_changes(saved_with, self._spec) if change.rule == OnChange.FIXED]
                if fixed:
                    return f"Step {checkpoint.step} was saved with another spec: {fixed[0]}."
        return None

    def keep_final_checkpoint(self) -> None:
        # A run that was shortened to its checkpoint did not know that this was its last.
        if last := committed.newest(self.submission.run):
            committed.make_permanent(last, stays_whole=False)

    def discard_unfinished_save(self, attempt: Attempt) -> None:
        committed.delete([committed.draft_path(attempt, 0).parent])

    def expected_save_seconds(self, *, measured: bool) -> float:
        events = self.submission.events() if measured else []
        return expected_save_seconds(self._spec, [event for event in events if event["event"] == "saved"])

    def self_test_tasks(self, attempt: Attempt) -> list[str]:
        if not self.submission.is_check:
            return []
        kernels = [event["kernels"] for event in attempt.events() if event["event"] == "initialised"][-1]
        return ["replay"] if kernels == "torch" else ["replay", "compare_kernels"]

    def files_to_probe(self) -> list[str]:
        # Staged data is checked, and repaired, after the node checks.
        datasets = self.submission.read("data") if self._spec.data.stage == "none" else []
        prefixes = [shard["file"]["prefix"] for dataset in datasets for shard in dataset["shards"][:1]]
        return list({Path(prefix).parent: f"{prefix}.bin" for prefix in prefixes}.values())

    @property
    def stages_to_nodes(self) -> bool:
        return self._spec.data.stage == "node"

    @property
    def replica_layout(self) -> ReplicaLayout:
        # A tensor and context group has consecutive ranks. megatron puts a pipeline's stages a whole stage apart.
        parallel = self._spec.parallel
        return ReplicaLayout(parallel.tensor * parallel.context, parallel.pipeline)

    @property
    def max_rollbacks(self) -> int:
        return self._spec.spikes.max_rollbacks
