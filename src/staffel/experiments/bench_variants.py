"""Which variants of a spec a bench tries, each as the overrides that set it apart."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from staffel.errors import InputError
from staffel.models.training_rules import validate
from staffel.plan.estimate.hardware import find_machine
from staffel.plan.search.layouts import overrides_between
from staffel.plan.search.ranking import search
from staffel.spec.findings import Findings
from staffel.spec.notation import split_commas
from staffel.spec.schema.trainer import Spec
from staffel.workloads.megatron.memory_fit import plan_for

_MOST_VARIANTS = 64


@dataclass(frozen=True)
class Sweep:
    grid: Sequence[str]  # Each is KEY=A,B,...
    top: int
    is_weak: bool
    steps: int


def variants(spec: Spec, sweep: Sweep) -> list[list[str]]:
    found = _grid(sweep.grid) if sweep.grid else _best_layouts(spec, sweep.top)
    if len(found) > _MOST_VARIANTS:
        raise InputError(f"That makes {len(found)} jobs, and a bench takes {_MOST_VARIANTS}. Try fewer values at once.")
    return found


def _grid(axes: Sequence[str]) -> list[list[str]]:
    choices: dict[str, list[str]] = {}
    for axis in axes:
        key, _, text = axis.partition("=")
        if not key or not (values := split_commas(text)):
            raise InputError(f"--grid {axis} names no values. Write it like train.micro_batch=1,2,4.")
        if key in choices:
            raise InputError(f"{key} is varied twice. Give all of its values at once.")
        choices[key] = [f"{key}={value}" for value in dict.fromkeys(values)]
    return [list(each) for each in itertools.product(*choices.values())]


def _best_layouts(spec: Spec, top: int) -> list[list[str]]:
    """The spec's own comes first, to be beaten."""
    validate(spec, findings := Findings(dry_run=True, default_place=spec.name))
    findings.refuse_if_errors()
    if not (machine := find_machine(spec)):
        raise InputError(
            f"The plan does not know the GPUs of {spec.site.name} in {spec.train.precision}, and so ranks no layouts. "
            "Set site.node.gpu_model, or name the variants with --grid or --nodes."
        )
    planned = plan.spec if (plan := plan_for(spec)) else spec
    best = [overrides_between(planned, each.spec) for each in search(planned, machine)[:top]]
    return [[], *filter(None, best)]
