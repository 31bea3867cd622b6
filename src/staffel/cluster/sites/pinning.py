"""Plans which cores, memory, GPU and adapter each of a node's ranks gets."""

from dataclasses import dataclass

from staffel.spec.loading import this_machine
from staffel.spec.notation import parse_indices
from staffel.spec.schema.launch import LaunchSpec
from staffel.spec.schema.site import RankPinning


@dataclass(frozen=True)
class Pin:
    local_rank: int
    core_count: int
    cores: list[int] | None = None  # None where Slurm or the node picks them.
    numa: list[int] | None = None
    gpu: int | None = None
    nic: str | None = None


def plan_pinning(spec: LaunchSpec) -> list[Pin]:
    """Return each local rank's pinning: from the site's table if that applies, or else an even share of the cores."""
    node, ranks = spec.site.node, spec.job.ranks_per_node
    # The table's core numbers are valid only if the job has the whole node.
    if node.exclusive and len(node.pinning) >= ranks:
        slots = 1 if spec.on_gpus else len(node.pinning) // ranks
        return [_from_table(rank, node.pinning[rank * slots :][:slots], spec.on_gpus) for rank in range(ranks)]
    gpus = list(range(ranks)) if spec.on_gpus else [None] * ranks
    if spec.on_slurm:
        count = node.cores // (ranks if node.exclusive else node.gpus or ranks)
        return [Pin(rank, max(1, count), gpu=gpu) for rank, gpu in enumerate(gpus)]
    cores = this_machine.local_cores()[: node.cores]
    count = max(1, len(cores) // ranks)
    return [Pin(rank, count, cores[rank * count % len(cores) :][:count], gpu=gpu) for rank, gpu in enumerate(gpus)]


def is_derived_on_node(spec: LaunchSpec) -> bool:
    """Return whether each node works its pinning out from its own topology, since the site has no table for it."""
    return spec.on_slurm and spec.site.node.exclusive and len(spec.site.node.pinning) < spec.job.ranks_per_node


def hex_mask(indices: list[int]) -> str:
    return hex(sum(1 << index for index in indices))


def _from_table(rank: int, slots: list[RankPinning], on_gpus: bool) -> Pin:
    cores = sorted(core for slot in slots for core in parse_indices(slot.cores))
    numa = sorted({domain for slot in slots if slot.numa for domain in parse_indices(slot.numa)})
    gpu = (rank if slots[0].gpu is None else slots[0].gpu) if on_gpus else None
    return Pin(rank, len(cores), cores, numa or None, gpu, slots[0].nic)
