"""The life cycle that exports and evaluations share. The job that trains starts side jobs, and never waits for one."""

import json
import os
import sys
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, TypeVar

from staffel.cluster.rank_command import RankCommand, single_process_variables
from staffel.cluster.scheduler.interface import scheduler_for
from staffel.errors import NoAnswerError, StaffelError, explained
from staffel.run.checkpoints.pending_work import PendingWork
from staffel.run.directory import Submission
from staffel.supervise.tasks.checkpoint_task import CheckpointTask

LAST_POLL_SECONDS = 30
# What `entry.py` and `rank.sh` need to start a process as they would a rank.
_JOB_VARIABLES = ("STAFFEL_CONTAINER_GETS", "STAFFEL_PACKAGES", "STAFFEL_IMAGE", "STAFFEL_NODE_COPIES")

Work = TypeVar("Work", bound=PendingWork)


class SideJobTask(CheckpointTask[Work]):
    """Starts side jobs. Each runs `script` on the host, which runs `module` as a rank would, in the container."""

    kind: ClassVar[str]
    script: ClassVar[str]  # A file in this folder.
    module: ClassVar[str]
    command_that_catches_up: ClassVar[str]

    def __init__(self, submission: Submission, rank_command: RankCommand) -> None:
        super().__init__(submission)
        self._rank_command, self._scheduler = rank_command, scheduler_for(self._spec)
        self._has_warned = False

    @property
    @abstractmethod
    def is_wanted(self) -> bool:
        """Whether the spec asks for this work."""

    @abstractmethod
    def needing_a_job(self) -> Iterable[Work]:
        """Return the work for which a side job should start now."""

    def due(self) -> Iterable[Work]:
        submission = self._submission
        if not self.is_wanted or submission.is_check or submission.is_bench:
            return []
        submission.run.check_claim()
        return self.needing_a_job() if submission.run.last_submission() == submission else []

    def warn(self, error: StaffelError | OSError) -> None:
        will_ask_again = isinstance(error, NoAnswerError) and not self._is_stopping.is_set()
        if not self._has_warned and not will_ask_again:
            self._has_warned = True
            advice = f"{self.command_that_catches_up} on a login node catches up."
            self._submission.warn(f"A checkpoint's {self.kind} could not be started. {explained(error)} {advice}")

    def _command(self, *arguments: str, variables: Mapping[str, str] = {}) -> list[str]:
        """Return the side job's command: `python SCRIPT SUBMISSION ARGUMENTS... VARIABLES MODULE_COMMAND...`."""
        submission = self._submission
        inherited = {name: os.environ[name] for name in _JOB_VARIABLES if name in os.environ}
        for_module = json.dumps({**single_process_variables(self.kind), **inherited, **variables})
        if self._rank_command:
            module = self._rank_command.for_module(self.module).words
        else:
            module = ["env", f"PYTHONPATH={submission.code}", sys.executable, "-B", "-m", self.module]
        claim = [f"{name}={value}" for name, value in submission.claim_variables.items()]
        script = [sys.executable, "-B", "-S", "-u", str(submission.code / "staffel/supervise/tasks" / self.script)]
        return ["env", *claim, *script, str(submission.path), *arguments, for_module, *module]
