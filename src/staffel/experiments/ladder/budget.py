"""Finds the size and the length that reach the lowest loss with a budget of GPU hours, by the plan's step times."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from staffel.data.corpus.datasets import Dataset
from staffel.errors import InputError
from staffel.experiments.ladder import scaling
from staffel.experiments.ladder.data_limits import most_read, repetition_warnings
from staffel.experiments.ladder.law import Fit
from staffel.experiments.ladder.placement import NoLayoutError, placement_values
from staffel.experiments.ladder.rungs import FEWEST_STEPS, as_overrides
from staffel.experiments.ladder.scaling import Values, multiplied_parameters, training_tokens, with_values
from staffel.models.parameters import total_parameters
from staffel.plan.estimate.hardware import require_machine
from staffel.plan.forecast import Plan, plan_on
from staffel.run.loss_forecast import LossEstimate
from staffel.spec.schema.trainer import Spec

# Candidates are up to this many times as wide as the target, and at least this factor apart in their parameters.
_WIDEST_FACTOR, _SIZE_FACTOR = 4, 1.3
# So many candidates are planned on each side of the best.
_NEIGHBOURS = 3
# Published ladders have forecast a few hundred times their compute (Gadre et al. 2024, arXiv 2403.08540).
FARTHEST_FORECAST = 1000


@dataclass(frozen=True)
class Candidate:
    """A model of the target's kind, trained for as long as the budget lasts."""

    parameters: int
    total_parameters: int
    estimate: LossEstimate
    epochs: float  # Of the dataset that is read most often.
    nodes: int
    step_seconds: float
    days: float
    gpu_hours: float
    overrides: list[str]  # These make it of the target's spec.


@dataclass(frozen=True)
class BudgetChoice:
    gpu_hours: float
    gpu: str
    candidates: list[Candidate]  # By rising size.
    best: Candidate
    warnings: list[str]


def choose_for_budget(target: Spec, datasets: Sequence[Dataset], fit: Fit, gpu_hours: float) -> BudgetChoice:
    """Plan the sizes around the best one, each with its own batch size, nodes and layout."""
    search = _Search(target, datasets, fit, gpu_hours)
    best = search.first_guess()
    while True:
        found = search.candidates_around(best)
        if not found:
            raise InputError(
                f"{gpu_hours:,g} GPU hours do not train any model of the target's kind for {FEWEST_STEPS} steps, "
                "on the target's nodes or fewer. Check --gpu-hours."
            )
        if (lowest := min(found, key=lambda index: found[index].estimate.loss)) == best:
            break
        best = lowest
    candidates = list(found.values())
    warnings = [
        *_limit_warnings(candidates, found[best], fit),
        *repetition_warnings("The best model for the budget", search.specs[best], datasets),
    ]
    if not target.on_gpus:
        warnings.append(
            f"{target.site.name} has no GPUs, so these are hours of a rank on its CPUs. Name a GPU with --gpu."
        )
    return BudgetChoice(gpu_hours, require_machine(target).gpu.name, candidates, found[best], warnings)


class _Search:
    """Plans sizes as they are asked for, since each needs a search for its layout."""

    def __init__(self, target: Spec, datasets: Sequence[Dataset], fit: Fit, gpu_hours: float) -> None:
        self._target, self._datasets, self._fit, self._gpu_hours = target, datasets, fit, gpu_hours
        self._sizes = _spaced_sizes(target)
        self._planned: dict[int, Candidate | None] = {}
        self.specs: dict[int, Spec] = {}

    def first_guess(self) -> int:
        """Return the index of the size that would be best if all sizes had the target's FLOPs a second."""
        target = self._target
        flops = training_tokens(target) * scaling.flops_per_token(target) * self._gpu_hours / _plan(target).gpu_hours
        specs = [with_values(target, values) for values in self._sizes]
        losses = [
            self._fit.law.loss(multiplied_parameters(spec), flops / scaling.flops_per_token(spec)) for spec in specs
        ]
        return losses.index(min(losses))

    def candidates_around(self, index: int) -> dict[int, Candidate]:
        """Return the neighbouring sizes that can run. If none can, go on to smaller ones, which need less of all."""
        first, stop = max(0, index - _NEIGHBOURS), min(len(self._sizes), index + _NEIGHBOURS + 1)
        for each in range(first, stop):
            if each not in self._planned:
                self._planned[each] = self._candidate(each)
        found = {each: candidate for each in range(first, stop) if (candidate := self._planned[each])}
        return found or (self.candidates_around(first - 1) if first else {})

    def _candidate(self, index: int) -> Candidate | None:
        target, values = self._target, self._sizes[index]
        try:
            values = values | placement_values(with_values(target, values), target.job.nodes)
        except NoLayoutError:
            return None
        sized = with_values(target, values)
        if (steps := _affordable_steps(sized, self._gpu_hours)) < FEWEST_STEPS:
            return None
        values |= scaling.length_values(target, sized, steps, scaling.warmup_steps(target, sized, steps))
        spec = self.specs[index] = with_values(target, values)
        plan, parameters = _plan(spec), multiplied_parameters(spec)
        return Candidate(
            parameters=parameters,
            total_parameters=total_parameters(spec),
            estimate=self._fit.estimate(parameters, training_tokens(spec)),
            epochs=most_read(spec, self._datasets)[1],
            nodes=spec.job.nodes,
            step_seconds=plan.step.seconds,
            days=plan.expected().days,
            gpu_hours=plan.expected().gpu_hours,
            overrides=as_overrides(values),
        )


def _spaced_sizes(target: Spec) -> list[Values]:
    """Return the keys of sizes that lie well apart, the smallest first. The target's own is one of them."""
    own = target.model.hidden
    widths = {own, *scaling.possible_widths(target.model, _WIDEST_FACTOR * own)}
    parameters = {
        hidden: multiplied_parameters(with_values(target, scaling.shape_values(target.model, hidden)))
        for hidden in widths
    }
    kept = [own]
    for hidden in sorted(widths, key=lambda hidden: abs(hidden - own)):
        if all(abs(math.log(parameters[hidden] / parameters[other])) >= math.log(_SIZE_FACTOR) for other in kept):
            kept.append(hidden)
    return [scaling.size_values(target, hidden) for hidden in sorted(kept)]


def _plan(spec: Spec) -> Plan:
    return plan_on(spec, require_machine(spec))


def _affordable_steps(spec: Spec, gpu_hours: float) -> int:
    """Return the most steps that the budget pays for, with the expected saves, failures and restarts."""
    steps = int(gpu_hours * 3600 / (_plan(spec).step.seconds * spec.ranks))
    while steps and (cost := _plan(with_values(spec, {"train.steps": steps})).expected().gpu_hours) > gpu_hours:
        steps = min(steps - 1, int(steps * gpu_hours / cost))
    return steps


def _limit_warnings(candidates: list[Candidate], best: Candidate, fit: Fit) -> Iterator[str]:
    """Yield a warning for each way in which the best model lies outside what the search or the rungs cover."""
    if best in (candidates[0], candidates[-1]):
        edge = "smallest" if best == candidates[0] else "largest"
        yield f"The best model is the {edge} of the target's kind that can run, so the optimum may lie beyond it."
    ratios = [point.tokens / point.parameters for point in fit.points]
    ratio = best.estimate.tokens / best.parameters
    if not min(ratios) <= ratio <= max(ratios):
        yield (
            f"The best model trains on {ratio:,.3g} tokens for each parameter, and the rungs on {min(ratios):,.3g} to "
            f"{max(ratios):,.3g}. So no rung confirms that this balance is the best."
        )
    beyond = best.parameters * best.estimate.tokens / max(point.parameters * point.tokens for point in fit.points)
    if beyond > FARTHEST_FORECAST:
        yield f"The best model has {beyond:,.0f} times the largest rung's compute. Add larger rungs, with --share."
