"""Predicts whether a spec fits, how fast it runs, and what it costs."""

import dataclasses
import functools
import math
from dataclasses import dataclass

from staffel.models.parameters import step_flops
from staffel.plan.estimate.hardware import Machine, find_machine, matching_gpus
from staffel.plan.estimate.layer_time import estimate_micro_batch
from staffel.plan.estimate.memory import StageMemory, needed_gib, stage_memory
from staffel.plan.estimate.step_time import StepTime, step_time
from staffel.plan.estimate.uncertainty import step_seconds_range
from staffel.plan.failures import DAY, Delays, RunForecast, automatic_interval_seconds, forecast_run
from staffel.plan.search.layouts import size_faults, with_job
from staffel.spec import batch_ramp
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.trainer import Spec
from staffel.spec.validation.partition_limits import time_limit

# Assumed: a node draws this many times its GPUs' power limit, for its CPUs, network and cooling.
_NODE_OVER_GPUS = 1.25
_MOST_SPARES = 64
_ASSUMED_DELAYS = Delays()


@dataclass(frozen=True)
class Plan:
    """The memory and speed of a spec's undisturbed training. `expected` adds saves, failures and the queue."""

    spec: Spec
    machine: Machine
    stages: list[StageMemory]
    step: StepTime
    # Whether `spec` has the torch kernels only because `auto` found no Transformer Engine on the ranks.
    is_auto: bool = False

    @property
    def peak_gib(self) -> float:
        return max(stage.gib for stage in self.stages)

    @property
    def needed_gib(self) -> float:
        return needed_gib(self.spec, self.peak_gib)

    @property
    def fits(self) -> bool:
        return self.needed_gib <= self.machine.gpu.memory_gib

    @property
    def is_gpu_certain(self) -> bool:
        """Whether the site's GPU name matches one model only. Slurm's `a100`, say, may mean one with more memory."""
        return len(matching_gpus(self.spec.site.node.gpu_model)) < 2

    @functools.cached_property
    def step_seconds_range(self) -> tuple[float, float]:
        return step_seconds_range(self.spec, self.machine)

    def range_of(self, figure: float) -> tuple[float, float]:
        """Return the range of a figure that grows with the step's time, such as the days or the GPU hours."""
        low, high = self.step_seconds_range
        return figure * low / self.step.seconds, figure * high / self.step.seconds

    @property
    def tokens_per_second(self) -> float:
        return self.spec.tokens_per_step / self.step.seconds

    @property
    def mfu(self) -> float:
        peak = self.machine.gpu.tflops[self.spec.train.precision] * 1e12
        return step_flops(self.spec) / (self.step.seconds * self.spec.ranks * peak)

    @property
    def days(self) -> float:
        return self.spec.train.steps * self._mean_step_seconds / DAY

    def seconds_for(self, steps: int, from_tokens: int) -> float:
        """Return the time that `steps` steps take after `from_tokens`. During a batch ramp, steps are shorter."""
        spec, costs, seconds = self.spec, estimate_micro_batch(self.spec, self.machine), 0.0
        for size, count in batch_ramp.batch_schedule(spec, from_tokens, steps):
            sized = dataclasses.replace(spec, train=dataclasses.replace(spec.train, global_batch=size))
            seconds += count * step_time(sized, self.machine, costs).seconds
        return seconds

    @functools.cached_property
    def _mean_step_seconds(self) -> float:
        steps = self.spec.train.steps
        return self.seconds_for(steps, 0) / steps if self.spec.train.batch_ramp.start else self.step.seconds

    @property
    def gpu_hours(self) -> float:
        return 24 * self.days * self.spec.ranks

    @property
    def energy_kwh(self) -> float:
        return self.gpu_hours * self.machine.gpu.watts * _NODE_OVER_GPUS / 1000

    @property
    def usd_per_gpu_hour(self) -> float:
        price = self.spec.site.usd_per_gpu_hour
        return self.machine.gpu.usd_per_hour if price is None else price

    def expected(self, delays: Delays = _ASSUMED_DELAYS) -> RunForecast:
        """Return the forecast with the spec's own checkpoint interval and spare nodes."""
        spec, checkpoint, step_seconds = self.spec, self.spec.checkpoint, self._mean_step_seconds
        in_steps = filter(None, (*spec.save_intervals, spec.train.steps))
        interval = min(in_steps) * step_seconds
        if checkpoint.every:
            is_auto = checkpoint.every == "auto"
            by_clock = automatic_interval_seconds(spec, delays) if is_auto else parse_seconds(checkpoint.every)
            interval = min(interval, max(by_clock, step_seconds))
        return self._outlook(delays, interval, spec.job.spare_nodes if spec.on_slurm else 0)

    def at_best(self, delays: Delays = _ASSUMED_DELAYS) -> RunForecast:
        """Return the forecast with the best checkpoint interval and number of spare nodes."""
        spec, step_seconds = self.spec, self._mean_step_seconds
        interval = min(max(automatic_interval_seconds(spec, delays), step_seconds), spec.train.steps * step_seconds)
        counts = range(min(_MOST_SPARES, spec.job.nodes // 8) + 1 if spec.on_slurm else 1)
        options = (self._outlook(delays, interval, spares) for spares in filter(self._takes, counts))
        # Spares are worth it while they shorten the run by a greater share than they add to its nodes.
        return min(options, key=lambda option: option.days * (spec.job.nodes + option.spare_nodes))

    def _outlook(self, delays: Delays, interval: float, spares: int) -> RunForecast:
        limit = time_limit(self.spec)
        job_seconds = parse_seconds(limit) if limit and self.spec.on_slurm else math.inf
        return forecast_run(self.spec, self._mean_step_seconds, job_seconds, delays, min(interval, job_seconds), spares)

    def _takes(self, spares: int) -> bool:
        """Return whether the site accepts this many spares. Also true if it refuses the job even without spares."""
        without, with_them = (size_faults(with_job(self.spec, spare_nodes=count)) for count in (0, spares))
        return bool(without) or not with_them


def plan_if_gpu_known(spec: Spec) -> Plan | None:
    """Plan a valid spec. Return None if the site has no GPUs, or its GPU is unknown or lacks the spec's precision."""
    machine = find_machine(spec) if spec.on_gpus else None
    return plan_on(spec, machine) if machine else None


def plan_on(spec: Spec, machine: Machine) -> Plan:
    return Plan(spec, machine, stage_memory(spec), step_time(spec, machine))
