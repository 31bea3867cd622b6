"""Ranks the layouts that fit, and finds how many GPUs a spec needs."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from staffel.plan.activations import footprint_of
from staffel.plan.costs import costs_of
from staffel.plan.failures import DAY, Delays
from staffel.plan.forecast import Plan, plan_on
from staffel.plan.layouts import pipelines, shardings
from staffel.plan.machine import Machine, machine_of
from staffel.plan.memory import GIB, needed_gib, peak_gib
from staffel.plan.parameters import step_flops, trained_parameters
from staffel.plan.saving import host_memory_fault
from staffel.plan.step import step_time
from staffel.spec import ramp
from staffel.spec.findings import Findings
from staffel.spec.limits import check_limits
from staffel.spec.schema import Spec

MOST_GPUS = 16384


@dataclass(frozen=True)
class Candidate:
    spec: Spec
    step_seconds: float
    needed_gib: float


def search(spec: Spec, machine: Machine, most_gib: float | None = None) -> list[Candidate]:
    """The layouts on the spec's ranks that fit the GPU, or `most_gib` of it, and whose checkpoints fit the host.

    The fastest is first.
    """
    most_gib = most_gib or machine.gpu.memory_gib
    # Weights, gradients and optimizer take at least 16 bytes a parameter, however they are spread.
    if 16 * trained_parameters(spec) > spec.ranks * most_gib * GIB:
        return []
    return sorted(_candidates(spec, machine, most_gib), key=lambda each: (each.step_seconds, each.needed_gib))


def least_that_fits(spec: Spec) -> Plan | None:
    """The fastest layout on the fewest GPUs."""
    return next(_best_of_each_size(spec, 1), None)


def least_for_deadline(spec: Spec, machine: Machine, days: float, delays: Delays) -> Plan | None:
    """The fastest layout on the fewest GPUs that are expected to end in time, with the same global batch."""
    whole_batches = ramp.samples_in(spec, 0, spec.train.steps) / spec.train.global_batch
    at_best = machine.matmul_seconds(step_flops(spec), spec.train.precision) * whole_batches / spec.site.speed
    plans = _best_of_each_size(spec, at_best / (days * DAY))
    return next((plan for plan in plans if plan.expected(delays).days <= days), None)


def resized(spec: Spec, least_gpus: float) -> Iterator[Spec]:
    """Parts of a node, and then node counts up to an eighth apart, among which are those that batches divide by."""
    per_node = spec.job.ranks_per_node
    counts = sorted({digits << shift for digits in range(1, 16) for shift in range(MOST_GPUS.bit_length())})
    for nodes, ranks in [*((1, ranks) for ranks in range(1, per_node)), *((nodes, per_node) for nodes in counts)]:
        if least_gpus <= nodes * ranks <= MOST_GPUS:
            yield dataclasses.replace(spec, job=dataclasses.replace(spec.job, nodes=nodes, ranks_per_node=ranks))


def beyond_limits(spec: Spec) -> list[str]:
    """Why the site's queue would not take a job of this size."""
    check_limits(spec, findings := Findings())
    return [error.removeprefix(": ") for error in findings.errors]


def _best_of_each_size(spec: Spec, least_gpus: float) -> Iterator[Plan]:
    for sized in resized(spec, least_gpus):
        if (machine := machine_of(sized)) and (found := search(sized, machine)):
            yield plan_on(found[0].spec, machine)


def _candidates(spec: Spec, machine: Machine, most_gib: float) -> Iterator[Candidate]:
    for sharded, depths in shardings(spec):
        for recompute in ("none", "selective", "full"):
            base = dataclasses.replace(sharded, parallel=dataclasses.replace(sharded.parallel, recompute=recompute))
            footprint = footprint_of(base)
            # No pipeline can split one layer, or the logits.
            if max(footprint.logits, footprint.layer + footprint.layer_backward) > most_gib * GIB:
                continue
            costs = costs_of(base, machine)
            for layout in (each for stages in depths for each in pipelines(base, stages, costs)):
                if (needed := needed_gib(layout, peak_gib(layout, footprint))) <= most_gib and not host_memory_fault(
                    layout
                ):
                    yield Candidate(layout, step_time(layout, machine, costs).seconds, needed)
