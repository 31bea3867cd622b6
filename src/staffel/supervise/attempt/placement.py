"""Orders the nodes so that the ranks which work on the same samples sit under one switch."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from staffel.spec.schema.trainer import Spec


def arrange(candidates: Sequence[str], switches: Mapping[str, str], spec: Spec) -> list[str]:
    """`job.nodes` of the candidates, in the order of the ranks. `switches` is empty where Slurm names none."""
    nodes, each = spec.job.nodes, spec.job.ranks_per_node
    if not switches and not spec.site.network.switch_nodes:
        return list(candidates[:nodes])
    # A tensor and context group has consecutive ranks. megatron puts a pipeline's stages a whole stage apart.
    group = math.lcm(spec.parallel.tensor * spec.parallel.context, each) // each
    stages = spec.parallel.pipeline if nodes % (group * spec.parallel.pipeline) == 0 else 1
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
