"""Has all ranks agree after each step whether to save and whether to stop, in one collective."""

import time
from typing import NamedTuple

from staffel.run import events
from staffel.spec.schema.trainer import Spec
from staffel.train.checkpoint.saver import Saver
from staffel.train.progress import Progress, falls_on
from staffel.train.telemetry.stopwatch import StepClock
from staffel.train.telemetry.stragglers import StragglerDetector
from staffel.train.world import Rank

# The steps and saves before a deadline may take this many times as long as those that were measured.
_SAFETY_FACTOR = 2


class StepFlags(NamedTuple):
    """Says what happens after a step. Each flag is set if any rank has set it."""

    stop: bool = False  # A user has asked the run to stop.
    yields: bool = False  # A changed submission waits to take over.
    is_late: bool = False  # Another step would not end before the deadline.
    save: bool = False
    by_signal: bool = False
    is_writing: bool = False  # The files of the save under way are not all written yet.
    compares_speeds: bool = False  # It is time to look for slow ranks.

    @property
    def ending(self) -> type[events.TrainingEnded] | None:
        if self.stop:
            return events.Stopped
        return events.Paused if self.is_late or self.by_signal else events.Yielded if self.yields else None


class FlagVote:
    """Collects the ranks' flags. Only rank 0 reads the run directory, and watches the deadline."""

    def __init__(self, rank: Rank, saver: Saver, clock: StepClock, dataset_count: int) -> None:
        self._rank, self._spec, self._saver = rank, rank.spec, saver
        self._stragglers = StragglerDetector(rank, clock)
        self._validation_samples = dataset_count * self._spec.validation_samples
        self._is_bench = rank.attempt.submission.is_bench

    def agree(self, progress: Progress, next_step_seconds: float, *, is_traced: bool) -> StepFlags:
        """Return the flags of all ranks, and compare their speeds if that is due. Collective."""
        own = {
            "by_signal": self._rank.heartbeat.got_sigterm,
            "is_writing": self._saver.is_writing(),
            # A traced step says nothing about a rank's speed.
            "compares_speeds": not is_traced and self._stragglers.add_step(),
        }
        if files := self._rank.leader_io:  # Only rank 0 reads the run directory.
            instructions = files.instructions()
            own["stop"], own["yields"] = instructions.stop, instructions.yields
            needed_seconds = _SAFETY_FACTOR * self._seconds_for_one_more_step(progress, next_step_seconds)
            own["is_late"] = time.time() + needed_seconds >= instructions.deadline_epoch_seconds
            own["save"] = self._saver.is_due(progress.step)
        flags = StepFlags(*self._rank.any_rank(*StepFlags(**own)))
        if flags.compares_speeds:
            self._stragglers.compare()
        return flags

    def _seconds_for_one_more_step(self, progress: Progress, step_seconds: float) -> float:
        """Estimate the next step, with its validation and with the saves before the ranks could exit."""
        samples = self._validation_samples if is_validation_due(self._spec, progress.step + 1) else 0
        batches = samples / len(progress.next_batch(self._spec))
        save_seconds = 0 if self._is_bench else self._saver.seconds_for_last_saves(progress.step + 1)
        # A validation batch has no backward pass, so it takes less than half a step.
        return step_seconds * (1 + batches / 2) + save_seconds


def is_validation_due(spec: Spec, step: int) -> bool:
    every = spec.validation.every_steps
    return falls_on(step, every) or (every > 0 and step == spec.train.steps)
