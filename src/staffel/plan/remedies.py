"""The cheapest changes that make a spec fit. None of them changes what is trained."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from staffel.plan.forecast import Plan
from staffel.plan.layouts import changes
from staffel.plan.machine import machine_of
from staffel.plan.search import Candidate, Effort, beyond_limits, resized, search
from staffel.spec.schema import Spec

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


def remedies(plan: Plan, *, ran_out: bool = False) -> list[Remedy]:
    """The fewest changes first, then more that are faster. More GPUs only if nothing else helps, and the site has them.

    `ran_out` says that a real run of this spec ran out of memory, whatever the plan thinks.
    """
    most_gib = plan.machine.gpu.memory_gib
    most_gib = min(most_gib, _CLEARLY_LESS * plan.needed_gib) if ran_out else most_gib
    effort = Effort()
    for sized in _sizes(plan.spec):
        if (machine := machine_of(sized)) and (found := search(sized, machine, most_gib, effort)):
            return _cheapest(plan.spec, found)
    return []


def _sizes(spec: Spec) -> Iterator[Spec]:
    yield spec
    whole_nodes = dataclasses.replace(spec.job, ranks_per_node=spec.site.node.gpus or spec.job.ranks_per_node)
    for sized in resized(dataclasses.replace(spec, job=whole_nodes), spec.ranks + 1):
        if not beyond_limits(sized) and (spec.on_slurm or sized.job.nodes == 1):
            yield sized


def _cheapest(spec: Spec, fastest_first: list[Candidate]) -> list[Remedy]:
    options = [Remedy(changes(spec, each.spec), each.needed_gib, each.step_seconds) for each in fastest_first]
    kept: list[Remedy] = []
    for option in sorted(options, key=lambda each: len(each.overrides)):
        if not kept or option.step_seconds < _WORTH_MORE_CHANGES * kept[-1].step_seconds:
            kept.append(option)
    return kept[: _MOST_REMEDIES - 1] + kept[_MOST_REMEDIES - 1 :][-1:]
