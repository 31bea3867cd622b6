"""Gathers everything that `staffel plan` says about one spec on one kind of GPU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from staffel.errors import InputError
from staffel.plan.checkpoint_cost import CheckpointSpace, checkpoint_space, host_memory_fault
from staffel.plan.estimate.gpus import smallest
from staffel.plan.estimate.hardware import require_machine
from staffel.plan.failures import Delays, RunForecast
from staffel.plan.forecast import Plan, plan_on
from staffel.plan.search import ranking
from staffel.plan.search.finetuning_methods import Method, methods
from staffel.plan.search.layouts import overrides_between
from staffel.plan.search.ranking import Candidate, TooManyLayoutsError
from staffel.plan.search.remedies import Remedy, remedies
from staffel.plan.search.validity import lacks_transformer_engine, layout_faults, size_faults, with_kernels
from staffel.spec.schema.trainer import Spec

_Found = TypeVar("_Found")
# Under `megatron:`, these change memory or time in ways that the plan does not follow.
_NOT_MODELLED = (
    *("recompute_method", "recompute_modules", "recompute_num_layers", "distribute_saved_activations"),
    *("window_size", "cp_comm_type", "first_last_layers_bf16", "activation_func_fp8_input_store"),
)


@dataclass(frozen=True)
class PlanOptions:
    """What the command line asks beyond the plan itself."""

    search: bool
    deadline_days: float | None
    delays: Delays


@dataclass(frozen=True)
class PlanReport:
    given: Spec  # Every proposal is a change of this. The plan is for another only if its layout is not valid.
    plan: Plan
    expected: RunForecast
    best: RunForecast  # With the best checkpoint interval and number of spares.
    room: CheckpointSpace
    remedies: list[Remedy]
    least: Plan | None  # On the fewest GPUs that fit.
    in_time: Plan | None  # On the fewest GPUs that meet the deadline.
    layouts: list[Candidate]
    methods: list[Method]
    warnings: list[str]
    unsearched: list[str]  # Of `remedies` and `least`, those that had too many layouts to try.


def answer(spec: Spec, warnings: list[str], question: PlanOptions) -> PlanReport:
    """Plan a spec, and run the searches that the question and the result call for."""
    machine, days, delays = require_machine(spec), question.deadline_days, question.delays
    if days and not spec.on_gpus:
        raise InputError(f"--deadline counts GPUs, and site {spec.site.name} has none. Name a kind with --gpu.")
    layouts = ranking.search(spec, machine) if question.search else []
    planned, faults = spec, layout_faults(spec)
    if faults:
        other = layouts[0].spec if layouts else ranking.any_valid_layout(spec, machine)
        if other is None:
            raise InputError("\n".join([*faults, f"No other layout is valid on these {spec.ranks} ranks either."]))
        planned, changes = other, " ".join(overrides_between(spec, other))
        warnings = [*warnings, f"The spec's own layout is not valid, so the plan is for {changes}. {' '.join(faults)}"]
    plan = plan_on(planned, machine)
    in_time = ranking.fewest_gpus_for_deadline(spec, machine, days, delays) if days else None
    too_large = size_faults(spec)
    unsearched: list[str] = []

    def if_within_bounds(name: str, find: Callable[[], _Found]) -> _Found | None:
        """Run a search that nobody has asked for. If it is too large, warn and go on without it."""
        try:
            return find()
        except TooManyLayoutsError as refusal:
            unsearched.append(name)
            too_large.append(str(refusal))
            return None

    ways_to_fit = None if plan.fits else if_within_bounds("remedies", lambda: remedies(plan, given=spec))
    least = if_within_bounds("least", lambda: ranking.fewest_gpus_that_fit(spec)) if spec.on_gpus else None
    return PlanReport(
        given=spec,
        plan=plan,
        expected=plan.expected(delays),
        best=plan.at_best(delays),
        room=checkpoint_space(planned),
        remedies=ways_to_fit or [],
        least=least,
        in_time=in_time,
        layouts=layouts,
        methods=methods(planned),
        warnings=[*warnings, *dict.fromkeys(too_large), *_assumption_warnings(plan)],
        unsearched=unsearched,
    )


def smallest_that_fits(answers: list[PlanReport]) -> str | None:
    """Return the name of the smallest GPU that fits the spec's own layout."""
    return smallest([answer.plan.machine.gpu for answer in answers if answer.plan.fits])


def _assumption_warnings(plan: Plan) -> Iterator[str]:
    """Yield a warning for each assumption that may make the plan wrong."""
    spec = plan.spec
    if not spec.on_gpus and spec.site.speed == 1:
        yield f"{spec.site.name} has no GPUs, and a CPU's speed is a guess. Name a GPU with --gpu, or --calibrate."
    if not plan.is_gpu_certain:
        yield f"The site's {spec.site.node.gpu_model} is taken as {plan.machine.gpu.name}. If it is not, add --gpu."
    if plan.fits and lacks_transformer_engine(spec) and not plan_on(with_kernels(spec, "torch"), plan.machine).fits:
        yield "`submit` would refuse this layout: it fits only with Transformer Engine, which this Python lacks."
    if fault := host_memory_fault(spec):
        yield fault
    for name in _NOT_MODELLED:
        if spec.megatron.get(name):
            yield f"The plan leaves megatron.{name} out of account."
