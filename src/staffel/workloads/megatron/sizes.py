"""Works out the node counts on which the trainer takes the same steps, and checks `job.min_time` against them."""

import math
from collections.abc import Container

from staffel.plan.checkpoint_cost import host_memory_fault
from staffel.plan.failures import Delays
from staffel.plan.search.layouts import layout_faults, size_faults
from staffel.run.sizes import Size, Sizes
from staffel.spec.findings import Findings
from staffel.spec.notation import format_seconds, parse_seconds
from staffel.spec.schema.trainer import Spec
from staffel.workloads.megatron.memory_fit import gpu_memory_need, plan_for
from staffel.workloads.size_choice import SizeChoice, choose_sizes


def trainer_sizes(spec: Spec, findings: Findings, *, assumed_to_fit: Container[int]) -> SizeChoice:
    """Return the sizes of a valid spec. The plan's memory rules out none of the counts in `assumed_to_fit`."""

    def obstacle(nodes: int) -> str | None:
        sized = spec.on_nodes(nodes)
        faults = [*layout_faults(sized), *size_faults(sized)]
        fault = faults[0] if faults else None if nodes in assumed_to_fit else _memory_fault(sized)
        # The rest of a fault is its advice, which is meant for a job of only this size.
        return fault and f"{fault.partition('. ')[0].removesuffix('.')}."

    choice = choose_sizes(spec, findings, lambda nodes: _misfit(spec.on_nodes(nodes)), obstacle)
    sizes = Sizes([Size(nodes, _step_seconds(spec.on_nodes(nodes))) for nodes in choice.sizes.counts])
    if sizes.is_flexible:
        _warn_of_dropout(spec, findings)
    if spec.job.min_time:
        _check_min_time(spec.on_nodes(sizes.smallest), sizes.step_seconds(sizes.smallest), findings)
    return SizeChoice(sizes, choice.left_out)


def _misfit(sized: Spec) -> str | None:
    if sized.ranks % sized.replica_ranks:
        return f"tensor x pipeline x context = {sized.replica_ranks} does not divide the {sized.ranks} ranks."
    if sized.train.global_batch % (sized.data_parallel * sized.train.micro_batch):
        return (
            f"train.global_batch={sized.train.global_batch} does not divide among {sized.data_parallel} replicas "
            f"in micro-batches of {sized.train.micro_batch}."
        )
    return None


def _memory_fault(sized: Spec) -> str | None:
    if (plan := plan_for(sized)) and not plan.fits:
        return gpu_memory_need(plan)
    fault = host_memory_fault(sized)
    return fault and fault[0].lower() + fault[1:]


def _step_seconds(sized: Spec) -> float | None:
    plan = plan_for(sized)
    return plan.step.seconds if plan else None


def _warn_of_dropout(spec: Spec, findings: Findings) -> None:
    rates = {"model.dropout": spec.model.dropout, "lora.dropout": spec.lora.dropout}
    rates |= {f"megatron.{name}": spec.megatron.get(name, 0) for name in ("hidden_dropout", "attention_dropout")}
    if key := next((key for key, rate in rates.items() if rate), None):
        findings.warn(
            ("job.min_nodes", key),
            f"{key} draws other masks on each number of nodes. The run trains as well, but its losses depend on the "
            "sizes that its jobs get.",
        )


def _check_min_time(smallest: Spec, step_seconds: float | None, findings: Findings) -> None:
    """Refuse a job that could not start, take a step and save. Without a plan, only the save's time is known."""
    costs = Delays().costs(smallest, step_seconds or 0)
    needed_seconds = costs.save.seconds + (costs.start.seconds + step_seconds if step_seconds else 0)
    # Slurm rounds times up to whole minutes.
    needed_minutes = math.ceil(needed_seconds / 60)
    if math.ceil(parse_seconds(smallest.job.min_time or "") / 60) < needed_minutes:
        findings.error(
            "job.min_time",
            f"job.min_time={smallest.job.min_time} is too short. To start, take a step and save, a job needs "
            f"{format_seconds(60 * needed_minutes)} by the plan. Use several times that.",
        )
