"""Chooses the nodes and the layout for a scaled model, on its target's site."""

import math
from collections.abc import Iterator

from staffel.errors import InputError
from staffel.experiments.ladder.scaling import Values, with_values
from staffel.plan.estimate.hardware import find_machine
from staffel.plan.search.layouts import with_job
from staffel.plan.search.ranking import Candidate, search
from staffel.spec.schema.trainer import Spec

# A model gets more nodes for as long as its GPU hours stay within this factor of the lowest.
_WORTH_THE_SPEED = 1.2
_LAYOUT_KEYS = ("tensor", "pipeline", "virtual_pipeline", "split", "context", "expert", "sequence", "recompute")


class NoLayoutError(InputError):
    """No layout of a scaled model fits the GPUs."""


def placement_values(sized: Spec, most_nodes: int) -> Values:
    """Return the keys of the job's size and layout. `sized` still has those of its target."""
    # The target's range of sizes says nothing about a smaller model's.
    rigid: Values = {"job.min_nodes": None} if sized.job.min_nodes else {}
    sized = with_values(sized, {"parallel.tensor_overlap": None, "job.spare_nodes": 0, **rigid})
    placed = _planned(sized, most_nodes) if sized.on_gpus and find_machine(sized) else _data_parallel(sized)
    values = {f"parallel.{key}": getattr(placed.parallel, key) for key in (*_LAYOUT_KEYS, "tensor_overlap")}
    values |= {f"job.{key}": getattr(placed.job, key) for key in ("nodes", "ranks_per_node", "spare_nodes")}
    return values | rigid | {"train.micro_batch": placed.train.micro_batch}


def _planned(sized: Spec, most_nodes: int) -> Spec:
    """Return the plan's fastest layout on the most nodes that the model uses well."""
    best: Candidate | None = None
    lowest_cost = math.inf
    for job in _growing_jobs(sized, most_nodes):
        machine = find_machine(job)
        if not (found := search(job, machine) if machine else []):
            continue
        cost = found[0].step_seconds * job.ranks
        lowest_cost = min(lowest_cost, cost)
        if cost > _WORTH_THE_SPEED * lowest_cost:
            break
        best = found[0]
    if best is None:
        raise NoLayoutError(
            f"By the plan, no layout of the model of width {sized.model.hidden} with a batch of "
            f"{sized.train.global_batch} fits on up to {most_nodes} nodes. `staffel plan` shows what the target needs."
        )
    return best.spec


def _growing_jobs(sized: Spec, most_nodes: int) -> Iterator[Spec]:
    """Yield the spec on one node, and on more nodes up to `most_nodes`, each time about twice as many."""
    per_node = sized.job.ranks_per_node
    yield with_job(sized, nodes=1, ranks_per_node=math.gcd(per_node, sized.train.global_batch))
    counts = {most_nodes >> shift for shift in range(most_nodes.bit_length()) if most_nodes % (1 << shift) == 0}
    counts |= {1 << shift for shift in range(min(counts).bit_length())}
    for nodes in sorted(counts - {1}):
        yield with_job(sized, nodes=nodes)


def _data_parallel(sized: Spec) -> Spec:
    """Return a layout that needs no plan: data parallelism, and as much of the target's expert parallelism as fits."""
    batch = sized.train.global_batch
    per_node = math.gcd(sized.job.ranks_per_node, batch)
    nodes = math.gcd(sized.job.nodes, max(1, batch // per_node // sized.train.micro_batch), batch // per_node)
    values: Values = {f"parallel.{key}": 1 for key in ("tensor", "pipeline", "virtual_pipeline", "context")}
    values |= {"parallel.split": "even", "parallel.expert": math.gcd(sized.parallel.expert, nodes * per_node)}
    values |= {"job.nodes": nodes, "job.ranks_per_node": per_node}
    micro_batch = math.gcd(sized.train.micro_batch, batch // (nodes * per_node))
    return with_values(sized, values | {"train.micro_batch": micro_batch})
