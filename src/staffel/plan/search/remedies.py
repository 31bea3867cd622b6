"""Finds the cheapest changes that make a spec fit. None of them changes what is trained."""

from collections.abc import Iterator
from dataclasses import dataclass

from staffel.plan.estimate.hardware import find_machine
from staffel.plan.forecast import Plan
from staffel.plan.search.layouts import overrides_between
from staffel.plan.search.ranking import Candidate, LayoutBudget, resized, search
from staffel.plan.search.validity import layout_faults, size_faults, with_job, with_kernels
from staffel.spec.schema.trainer import Spec

# After a run out of memory, a remedy needs at most this share of what the plan gave for that run.
_CLEARLY_LESS = 0.8
# More changes must give a step this much shorter.
_WORTH_MORE_CHANGES = 0.97
_MOST_REMEDIES = 3


@dataclass(frozen=True)
class Remedy:
    overrides: list[str]
    needed_gib: float
    step_seconds: float

    def __str__(self) -> str:
        return f"{' '.join(self.overrides)}  # {self.needed_gib:.1f} GiB, {self.step_seconds:,.2f} s a step"


def remedies(plan: Plan, *, ran_out: bool = False, given: Spec | None = None) -> list[Remedy]:
    """Return the remedy with the fewest changes, and then longer ones that are faster.

    They add GPUs only if nothing else helps, and the site has them. `ran_out` says that a real run of this spec ran out
    of memory, whatever the plan thinks. The changes are those of `given`, if that is not the plan's spec.
    """
    most_gib = plan.machine.gpu.memory_gib
    most_gib = min(most_gib, _CLEARLY_LESS * plan.needed_gib) if ran_out else most_gib
    effort = LayoutBudget()
    for sized in _sizes(plan.spec):
        found = search(sized, machine, most_gib, effort) if (machine := find_machine(sized)) else []
        if plan.is_auto:
            found = [candidate for candidate in found if not layout_faults(with_kernels(candidate.spec, "auto"))]
        if found:
            return _cheapest(given or plan.spec, found)
    return []


def _sizes(spec: Spec) -> Iterator[Spec]:
    yield spec
    whole_nodes = with_job(spec, ranks_per_node=spec.site.node.gpus or spec.job.ranks_per_node)
    yield from (sized for sized in resized(whole_nodes, spec.ranks + 1) if not size_faults(sized))


def _cheapest(spec: Spec, fastest_first: list[Candidate]) -> list[Remedy]:
    options = [
        Remedy(overrides_between(spec, layout.spec), layout.needed_gib, layout.step_seconds) for layout in fastest_first
    ]
    kept: list[Remedy] = []
    for option in sorted(options, key=lambda remedy: len(remedy.overrides)):
        if not kept or option.step_seconds < _WORTH_MORE_CHANGES * kept[-1].step_seconds:
            kept.append(option)
    return kept[: _MOST_REMEDIES - 1] + kept[_MOST_REMEDIES - 1 :][-1:]
