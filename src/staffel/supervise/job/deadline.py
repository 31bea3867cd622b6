"""Tracks when the job ends, and so by when its ranks must have saved."""

import time

_LONGEST_MARGIN_SECONDS = 60


class Deadline:
    def __init__(self, job_end_epoch_seconds: float) -> None:
        self._job_end = job_end_epoch_seconds
        self._started = time.time()
        self.is_preempted = False
        self.is_ending_early = False  # For a larger job.

    def update(self, seconds_left: float) -> None:
        """Take the job's end from Slurm, since an administrator can move it. Differences from rounding are ignored."""
        if not abs(time.time() + seconds_left - self._job_end) < 3:
            self._job_end = time.time() + seconds_left

    @property
    def epoch_seconds(self) -> float:
        """Return when the ranks must have saved. The margin is for their own exit and for the hand-over."""
        if self.is_preempted or self.is_ending_early:
            return 0.0
        return self._job_end - min(_LONGEST_MARGIN_SECONDS, (self._job_end - self._started) / 10)

    def has_seconds_left(self, seconds: float) -> bool:
        return time.time() + seconds < self.epoch_seconds
