"""Predicts whether a spec fits, how fast it runs, and what it costs."""

import dataclasses
import functools
import math
from dataclasses import dataclass

from staffel.models.parameters import step_flops
from staffel.plan import failures
from staffel.plan.estimate.gpus import matching_gpus
from staffel.plan.estimate.hardware import Machine, find_machine
from staffel.plan.estimate.layer_time import estimate_micro_batch
from staffel.plan.estimate.memory import StageMemory, needed_gib, stage_memory
from staffel.plan.estimate.step_time import StepTime, step_time
from staffel.plan.failures import DAY, Delays, RunForecast
from staffel.plan.search.validity import size_faults, with_job
from staffel.spec import batch_ramp
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.trainer import Spec
from staffel.spec.validation.partition_limits import time_limit

# Assumed: a node draws this many times its GPUs' power limit, for its CPUs, network and cooling.
_NODE_OVER_GPUS = 1.25


@dataclass(frozen=True)
class Plan:
    """The memory and speed of a spec's undisturbed training. `expected` adds saves, failures and the queue."""

    spec: Spec
    machine: Machine
    stages: list[StageMemory]
    step: StepTime
    # Whether `spec` has the torch kernels only because the ranks lack the engine that `auto` would take.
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
        """Whether the site names one GPU. With a family such as Slurm's `a100`, the real one may have more memory."""
        return len(matching_gpus(self.spec.site.node.gpu_model)) < 2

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
        """Return the time that so many steps take. A batch ramp's steps are shorter than `step`."""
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

    def expected(self, delays: Delays | None = None) -> RunForecast:
        return failures.forecast_as_specified(self.spec, self._mean_step_seconds, self._job_seconds, delays or Delays())

    def at_best(self, delays: Delays | None = None) -> RunForecast:
        """Return the outlook with the best checkpoint interval and number of spares."""
        return failures.at_best(self.spec, self._mean_step_seconds, self._job_seconds, delays or Delays(), self._takes)

    def _takes(self, spares: int) -> bool:
        """Return whether the site takes so many spares. A job that it refuses even without them is planned with any."""
        without, with_them = (size_faults(with_job(self.spec, spare_nodes=count)) for count in (0, spares))
        return bool(without) or not with_them

    @property
    def _job_seconds(self) -> float:
        limit = time_limit(self.spec)
        return parse_seconds(limit) if limit and self.spec.on_slurm else math.inf


def plan_if_gpu_known(spec: Spec) -> Plan | None:
    """Plan a valid spec. Return None if the site has no GPUs, or its GPU is unknown or lacks the spec's precision."""
    machine = find_machine(spec) if spec.on_gpus else None
    return plan_on(spec, machine) if machine else None


def plan_on(spec: Spec, machine: Machine) -> Plan:
    return Plan(spec, machine, stage_memory(spec), step_time(spec, machine))
