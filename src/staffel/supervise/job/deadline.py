"""When the job ends, and so by when its ranks must have saved."""

import math
import os
import time

from staffel.spec.notation import parse_seconds
from staffel.spec.schema.trainer import Spec

_LONGEST_MARGIN_SECONDS = 60


class Deadline:
    def __init__(self, spec: Spec) -> None:
        """Until Slurm has answered, a guess: only from 23.02 on does the environment tell."""
        limit = parse_seconds(spec.job.time) if spec.on_slurm and spec.job.time else math.inf
        told = os.environ.get("SLURM_JOB_END_TIME") if spec.on_slurm else None
        self._job_end = float(told) if told else time.time() + limit
        self._started = time.time()
        self.is_preempted = False

    def hear(self, seconds_left: float) -> None:
        """An administrator can move the limit. Slurm's rounding is no move."""
        if not abs(time.time() + seconds_left - self._job_end) < 3:
            self._job_end = time.time() + seconds_left

    @property
    def epoch_seconds(self) -> float:
        """The margin is for what the ranks cannot measure: their own exit, and the hand-over."""
        if self.is_preempted:
            return 0.0
        return self._job_end - min(_LONGEST_MARGIN_SECONDS, (self._job_end - self._started) / 10)

    def leaves(self, seconds: float) -> bool:
        return time.time() + seconds < self.epoch_seconds
