"""Asks the script to save and exit: for `staffel stop`, for a change, before the job's time is up, or after a TERM.

Only rank 0 watches the run directory. It tells the supervisor, whose agents then tell all ranks at the same moment.
"""

import os
import time
from contextlib import suppress

from staffel.errors import StaffelError
from staffel.run import events
from staffel.run.directory import Attempt
from staffel.run.heartbeat import Heartbeat
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.launch import LaunchSpec
from staffel.train.script.process import ScriptProcess
from staffel.train.script.progress import ProgressReader, is_reporter

_POLL_SECONDS = 0.5
_USUAL_SAVE_SECONDS = 600
# A script that prints so many steps after the signal, over more than its time to save, ignores the signal.
_MOST_LINES_AFTER_SIGNAL = 3


class CannotSaveError(StaffelError):
    """The script has to end, and cannot be asked to save first."""

    cause = "unknown"
    retry = "yes"


class Stopper:
    def __init__(
        self, attempt: Attempt, spec: LaunchSpec, heartbeat: Heartbeat, script: ScriptProcess, reader: ProgressReader
    ) -> None:
        self._attempt, self._keys, self._heartbeat = attempt, spec.workload, heartbeat
        self._script, self._reader = script, reader
        self._started, self._polled = time.time(), 0.0
        # On fewer nodes, the step that is under way and the save both take longer.
        self._slowdown = spec.ranks / int(os.environ["WORLD_SIZE"]) if spec.job.min_nodes else 1
        self._has_asked = self._has_checked_handler = False
        self._signalled: tuple[float, int] | None = None  # When, and after how many lines with steps.

    def poll(self) -> None:
        """Do whatever is due. Raise CannotSaveError if the script has to be killed."""
        if not self._has_asked and (reason := self._reason()):
            self._ask(reason)
        if self._signalled:
            self._refuse_to_train_on(*self._signalled)
        elif self._heartbeat.files.stop_file.exists():
            self._signal()
        elif self._reader.lines_with_steps > 1 and not self._has_checked_handler:
            self._has_checked_handler = True
            self._warn_if_it_cannot_save()

    def poll_once_more(self) -> None:
        """Record a TERM that came as the script exited, so that its exit does not pass for the run's end."""
        if self._heartbeat.got_sigterm and not self._has_asked:
            self._ask("signal")

    def _reason(self) -> str | None:
        if self._heartbeat.got_sigterm:
            return "signal"
        if self._heartbeat.files.rank or time.time() < self._polled + _POLL_SECONDS:
            return None
        self._polled, attempt = time.time(), self._attempt
        if attempt.run.stop_file.exists():
            return "stop"
        if attempt.yield_file.exists():
            return "yield"
        deadline = attempt.deadline()
        lead_seconds = self._save_seconds(deadline) if self._keys.save_signal else 0
        return "deadline" if time.time() + lead_seconds >= deadline else None

    def _save_seconds(self, deadline: float) -> float:
        if self._keys.save_time:
            return parse_seconds(self._keys.save_time) * self._slowdown
        return min(_USUAL_SAVE_SECONDS * self._slowdown, max(0.0, deadline - self._started) / 4)

    def _ask(self, reason: str) -> None:
        self._has_asked = True
        if is_reporter(self._attempt, "stop"):
            self._attempt.record(events.ScriptAskedToStop(reason=reason))
        self._heartbeat.ask_all_ranks_to_stop()

    def _signal(self) -> None:
        number = self._keys.save_signal
        self._signalled = time.time(), self._reader.lines_with_steps
        self._reader.expect_save()
        if number and (handlers := self._script.handlers_of(number)):
            for pid in handlers:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        # A script that is past its last step, or has exited, is left to end by itself.
        elif not self._reader.is_past_its_end and self._script.status is None:
            lacked = (
                f"it had no handler for {number.name} at that time" if number else "workload.stop_signal is not set"
            )
            raise CannotSaveError(f"The script was killed, since {lacked}.")

    def _refuse_to_train_on(self, signalled_at: float, lines_before: int) -> None:
        trains_on = self._reader.lines_with_steps - lines_before > _MOST_LINES_AFTER_SIGNAL
        if trains_on and time.time() > signalled_at + self._save_seconds(float("inf")):
            raise CannotSaveError(f"The script was killed, since it trained on after {self._keys.stop_signal}.")

    def _warn_if_it_cannot_save(self) -> None:
        number, script = self._keys.save_signal, self._script
        is_deaf = (
            number and not self._reader.is_past_its_end and not script.handlers_of(number) and script.status is None
        )
        if number and is_deaf and is_reporter(self._attempt, "handler"):
            self._attempt.warn(
                f"The script has no handler for {number.name}, which workload.stop_signal names. "
                "A stop or a time limit will lose the steps since its own last save."
            )
