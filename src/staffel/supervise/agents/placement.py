"""Orders an attempt's nodes by the network's switches."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from staffel.spec.schema.launch import LaunchSpec
from staffel.workloads.contract import ReplicaLayout


def arrange(
    candidates: Sequence[str], nodes: int, switches: Mapping[str, str], spec: LaunchSpec, layout: ReplicaLayout
) -> list[str]:
    """Return `nodes` of the candidates, so ordered that the ranks of one replica sit under one switch."""
    ranks_per_node = spec.job.ranks_per_node
    # `switches` is empty where Slurm names none.
    if not switches and not spec.site.network.switch_nodes:
        return list(candidates[:nodes])
    group = math.lcm(layout.group_ranks, ranks_per_node) // ranks_per_node  # In nodes.
    stages = layout.stages if nodes % (group * layout.stages) == 0 else 1
    width = group * stages
    by_switch = defaultdict(list)
    for name in candidates:
        by_switch[switches.get(name)].append(name)
    whole = [name for names in by_switch.values() for name in names[: len(names) // width * width]]
    left_over = [name for names in by_switch.values() for name in names[len(names) // width * width :]]
    chosen = [*whole, *left_over][:nodes]
    return [
        name
        for stage in range(stages)
        for first in range(0, nodes, width)
        for name in chosen[first + stage * group :][:group]
    ]
