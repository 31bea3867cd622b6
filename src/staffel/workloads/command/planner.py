"""The login node's half of the user's own script."""

import shlex
from collections.abc import Iterable, Sequence
from functools import cached_property

from staffel.cluster.environment import Export
from staffel.cluster.script import RankProgram
from staffel.run.directory import Submission
from staffel.spec.changes import Change
from staffel.spec.loading.load import Schema
from staffel.spec.schema.launch import LaunchSpec
from staffel.workloads.command.checks import check_script, missing_guarantees, warn_of_unbound_paths
from staffel.workloads.command.inputs import Inputs
from staffel.workloads.command.preset_checks import check_preset_options
from staffel.workloads.command.presets import fill_script_keys, preset_exports
from staffel.workloads.command.sizes import script_sizes
from staffel.workloads.planner import UsedPath, WorkloadPlanner
from staffel.workloads.registry import workload_for
from staffel.workloads.size_choice import SizeChoice

_SHOWN_CHARACTERS = 300


class CommandPlanner(WorkloadPlanner[LaunchSpec]):
    schema = Schema(LaunchSpec, fill_script_keys)

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self.spec, self.findings)

    @property
    def steps(self) -> int:
        last = self.run.last_submission()
        return self.spec.workload.steps or (workload_for(last).steps if last else 0)

    def check_spec(self) -> None:
        super().check_spec()
        check_script(self.spec, self.findings)
        check_preset_options(self.spec, self.findings)
        self._inputs.check_spec()

    def used_paths(self) -> Iterable[UsedPath]:
        directory = self.spec.workload.directory or ""
        yield UsedPath("workload.directory", "the script's directory", directory, "Move it, or set that key.")
        yield from self._inputs.used_paths()

    def directories_to_write(self) -> dict[str, str]:
        return self._inputs.directories_to_write()

    def survey(self, last: Submission | None) -> None:
        self.files_to_stage = self._inputs.survey(last)
        self.staging = self._inputs.staging
        if self.spec.container.image and not self.findings.errors:
            warn_of_unbound_paths(self.spec, self._paths_to_bind(), self.findings)

    def _paths_to_bind(self) -> list[str]:
        return [self.spec.workload.directory or "", *self._inputs.paths_to_bind()]

    def changes_since(self, earlier: Submission) -> list[Change]:
        return [*super().changes_since(earlier), *self._inputs.changes_since(earlier)]

    def has_steps_left(self, changes: Sequence[Change]) -> bool:
        # Only the script knows whether another command trains further.
        return any(change.key in ("workload.command", "workload.directory", "workload.steps") for change in changes)

    def choose_sizes(self, changes: Sequence[Change]) -> SizeChoice:
        return script_sizes(self.spec, self.findings)

    def program(self, submission: Submission, python: str) -> RankProgram:
        command = [python, "-B", "-u", "-m", "staffel.train.script", str(submission.path)]
        exports = [
            Export("STAFFEL_RUN_DIR", self.spec.run_dir, "For the script, which may keep its checkpoints there."),
            Export("PYTHONUNBUFFERED", "1", "Staffel reads the script's progress from its output."),
            *preset_exports(self.spec),
            *self._inputs.exports(),
        ]
        if self.spec.workload.preset == "transformers" and self.spec.job.min_nodes:
            record = self.run.path / "jobs" / f".batch-{submission.number}"
            exports.append(Export("STAFFEL_BATCH_FILE", str(record), "The Trainer's batch must not follow the size."))
        return RankProgram(command, self._paths_to_bind(), exports, stages_to_nodes=self.spec.workload.stage == "node")

    def summary(self) -> dict[str, list[str]]:
        workload = self.spec.workload
        line = workload.command if isinstance(workload.command, str) else shlex.join(workload.command or ())
        line = " ".join(line.replace("\\\n", " ").split())
        known = [f"preset {workload.preset}" if workload.preset else "", f"{self.steps:,} steps" if self.steps else ""]
        if workload.save_signal:
            stop = f"at a stop or a time limit, {workload.stop_signal} asks it to save and exit"
        else:
            stop = "a stop or a time limit kills it, and loses the steps since its own last save"
        shown = line if len(line) <= _SHOWN_CHARACTERS else f"{line[:_SHOWN_CHARACTERS]}..."
        return {
            "Script": [shown, ", ".join(filter(None, [f"once a rank, in {workload.directory}", *known])), stop],
            "Inputs": self._inputs.summary(),
        }

    def cautions(self, changes: Sequence[Change]) -> Iterable[str]:
        yield from missing_guarantees(self.spec)
        if changes and self.live_step is not None and not self.spec.workload.save_signal:
            yield "The script cannot be asked to save, so this change loses the steps since its own last save."

    def overrides_to_train_on(self) -> list[str]:
        return ["workload.command=LONGER_COMMAND", "--accept-changes"]
