"""Estimates what failures, saves and the queue cost a run. It needs only the standard library."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from staffel.plan.checkpoint_cost import expected_blocked_seconds, expected_save_seconds
from staffel.run.events import Saved
from staffel.spec.schema.trainer import Spec

DAY = 86400
# The bounds of the checkpoint interval. However rare hardware failures are, a day's work is worth a save.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 60, DAY


@dataclass(frozen=True)
class Delays:
    """The delays that a run is assumed to have, in seconds."""

    save: float | None = None  # How long a save blocks the training. None: estimate it from the size.
    restart: float = 600  # From a failure, or a job's start, to the next step.
    queue: float = 3600  # Between one job and the next.

    def blocked_seconds(self, spec: Spec) -> float:
        return expected_blocked_seconds(spec) if self.save is None else self.save


@dataclass(frozen=True)
class RunForecast:
    """What a whole run is expected to take, with its saves, failures and waits in the queue."""

    interval_seconds: float
    spare_nodes: int
    failures: float
    jobs: int
    days: float  # From the first step to the last, with the queue.
    training_share: float  # The share of those days that is spent on useful steps.
    gpu_hours: float  # With the spares.


def best_interval_seconds(spec: Spec, blocked_seconds: float, written_seconds: float = 0) -> float:
    """Return the time between saves that loses least, by Young's and Daly's formula.

    A save holds up the training for `blocked_seconds`. The next cannot start until `written_seconds` have passed.
    """
    between = seconds_between_failures(spec)
    best = math.sqrt(2 * blocked_seconds * between) - 2 * blocked_seconds / 3 if between < math.inf else math.inf
    return max(min(best, _LONGEST_INTERVAL), _SHORTEST_INTERVAL, written_seconds)


def measured_interval_seconds(spec: Spec, saves: Sequence[Saved]) -> float:
    """Return the interval for `checkpoint.every: auto`, from the last saves' measured times or else an estimate."""
    blocked = [save.blocked_seconds for save in saves[-3:]]
    blocked_seconds = statistics.median_low(blocked) if blocked else expected_blocked_seconds(spec)
    return best_interval_seconds(spec, blocked_seconds, expected_save_seconds(spec, saves))


def seconds_between_failures(spec: Spec) -> float:
    rate = spec.site.failures_per_1000_node_days * spec.job.nodes
    return 1000 * DAY / rate if rate else math.inf


def forecast_run(
    spec: Spec, step_seconds: float, job_seconds: float, delays: Delays, interval: float, spares: int
) -> RunForecast:
    """Return the forecast for this checkpoint interval and this number of spare nodes.

    Failures come at random. Each costs the work since the last save and a restart, and uses up a spare or else ends
    the job. At a site where a node's death kills its job, spares cost GPU hours but save no job.
    """
    useful, between = spec.train.steps * step_seconds, seconds_between_failures(spec)
    # An interval and its save are retried until no failure interrupts them. The tries are capped at e^50.
    stretch = interval + delays.blocked_seconds(spec)
    busy = useful / interval * (between * math.expm1(min(50, stretch / between)) if between < math.inf else stretch)
    failures = busy / between
    span = min(busy, max(job_seconds - delays.restart, job_seconds / 2))
    cut_share, mean_failures = _job_failure_odds(span / between, 0 if spec.site.node_failure_kills_job else spares)
    mean_span = between * mean_failures if failures else span
    cut, timed_out = busy / mean_span * cut_share, math.ceil(busy / mean_span * (1 - cut_share) - 1e-6)
    handovers = timed_out - 1 if span < busy and timed_out else 0
    in_jobs = busy + delays.restart * (failures + handovers)
    queued = delays.queue * (cut + handovers) if spec.on_slurm else 0
    gpu_hours = in_jobs / 3600 * (spec.job.nodes + spares) * spec.job.ranks_per_node
    jobs, elapsed = 1 + round(cut) + handovers, in_jobs + queued
    return RunForecast(interval, spares, failures, jobs, elapsed / DAY, useful / elapsed, gpu_hours)


def _job_failure_odds(expected: float, spares: int) -> tuple[float, float]:
    """Return the chance that a job meets more failures than it has spares, and its mean number of failures."""
    more = mean = -math.expm1(-expected)
    exactly = math.exp(-expected)
    for count in range(1, spares + 1):
        exactly *= expected / count
        more = max(0, more - exactly)
        mean += more
    return more, mean
