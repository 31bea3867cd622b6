"""Holds a spec against its plan, before it queues and after it has run out of memory."""

import dataclasses
from collections.abc import Sequence

from staffel.plan.checkpoint_cost import host_memory_fault
from staffel.plan.forecast import Plan, plan_if_gpu_known
from staffel.plan.search.validity import lacks_transformer_engine, with_kernels
from staffel.run.directory import Submission
from staffel.spec.changes import Change
from staffel.spec.findings import Findings
from staffel.spec.schema.trainer import Spec

_MEMORY_KEYS = (
    *("model.", "lora.", "parallel.", "megatron.", "site."),
    *("train.micro_batch", "train.precision", "train.kernels"),
)
_SIZE_KEYS = ("job.nodes", "job.ranks_per_node", "container.image")


def plan_for(spec: Spec) -> Plan | None:
    """Where the ranks run this very Python, it is known whether they have Transformer Engine."""
    if not lacks_transformer_engine(spec):
        return plan_if_gpu_known(spec)
    plan = plan_if_gpu_known(with_kernels(spec, "torch"))
    return plan and dataclasses.replace(plan, is_auto=True)


def check_host_memory(spec: Spec, findings: Findings, *, is_vouched: bool) -> None:
    """`is_vouched` makes a refusal a warning."""
    keys = ("job.nodes", "job.ranks_per_node", "site.node.memory_gib")
    if (fault := host_memory_fault(spec)) and is_vouched:
        findings.warn(keys, fault)
    elif fault:
        findings.error(keys, f"{fault} If you know better, add --assume-fits.")


def check_fit(plan: Plan, findings: Findings, *, is_vouched: bool) -> None:
    """`is_vouched` makes a refusal a warning."""
    if plan.fits:
        return
    gpu = plan.machine.gpu
    text = f"by the plan, a rank needs {plan.needed_gib:.1f} GiB, and the {gpu.name} has {gpu.memory_gib:.1f}."
    keys = ("parallel", "train.micro_batch", "job.nodes", "model")
    if is_vouched:
        return findings.warn(keys, text)
    found = _remedies(plan, ran_out=False)
    if found is None:
        found = ["another layout, perhaps, but there are too many layouts to search"]
    ways = "".join(f"\n  {line}" for line in found or ["no layout that this site can run"])
    if plan.is_gpu_certain:
        return findings.error(keys, f"{text} It fits with:{ways}\nIf you know better, add --assume-fits.")
    findings.warn(keys, f"{text} If the site's GPU is that one, it fits with:{ways}")


def has_fitted(last: Submission | None, changes: Sequence[Change]) -> bool:
    """What has trained before needs no plan's leave."""
    is_alike = not any(change.key.startswith((*_MEMORY_KEYS, *_SIZE_KEYS)) for change in changes)
    return bool(last and is_alike and any(event["event"] == "saved" for event in last.events()))


def advice(plan: Plan | None, *, ran_out: bool = False) -> list[str]:
    return (_remedies(plan, ran_out=ran_out) or []) if plan else []


def _remedies(plan: Plan, *, ran_out: bool) -> list[str] | None:
    """None if the search would exceed its bound."""
    # A search has imports of its own, which a spec that fits does not need.
    from staffel.plan.search.ranking import TooManyLayoutsError
    from staffel.plan.search.remedies import remedies

    try:
        return [str(remedy) for remedy in remedies(plan, ran_out=ran_out)]
    except TooManyLayoutsError:
        return None
