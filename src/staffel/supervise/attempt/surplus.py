"""Gives back to Slurm those nodes of a flexible job that neither train nor serve as spares."""

import os
from collections.abc import Sequence

from staffel.cluster.scheduler import slurm
from staffel.cluster.scheduler.inherited_variables import describe_nodes
from staffel.cluster.scheduler.interface import this_node
from staffel.errors import InputError, NoAnswerError
from staffel.run.directory import Attempt
from staffel.run.events import NodesGivenBack
from staffel.supervise.diagnosis.verdict import short_list
from staffel.supervise.job.allocation import Allocation


def give_back_surplus(attempt: Attempt, allocation: Allocation) -> None:
    """Shrink the job to its training nodes, its spares and its batch host. Nodes that must stay serve as spares."""
    spec, pool, job_id = allocation.spec, allocation.node_pool, allocation.scheduler.this_job_id()
    if not job_id or spec.job.min_nodes is None:
        return
    kept = nodes_to_keep(pool.pick(), pool.best_first(), spec.job.spare_nodes, this_node())
    if not (surplus := [node for node in pool.usable() if node not in kept]):
        return
    # psslurm goes by the job's first node list to its end, so a node that left could still take the job down.
    if spec.site.node_failure_kills_job:
        return _warn_of_spares(attempt, allocation, surplus, "This site's Slurm may end a job that loses a node.")
    try:
        held = slurm.nodes_of(job_id)
    except NoAnswerError as error:
        return _warn_of_spares(attempt, allocation, surplus, str(error))
    # A node that has died since the checks needs one of the surplus in its place.
    if kept <= set(held):
        _shrink(attempt, allocation, job_id, [node for node in held if node in kept], held)


def nodes_to_keep(training: Sequence[str], best_first: Sequence[str], spares: int, batch_host: str) -> set[str]:
    """Return the nodes that the job needs. Slurm cannot take the batch host, so it is the first of the spares."""
    idle = sorted((node for node in best_first if node not in training), key=lambda node: node != batch_host)
    return {*training, *idle[:spares], batch_host}


def _shrink(attempt: Attempt, allocation: Allocation, job_id: str, kept: list[str], held: list[str]) -> None:
    pool, leaving = allocation.node_pool, [node for node in held if node not in kept]
    # Slurm kills the agents on the nodes that leave, so they cannot clean up afterwards.
    pool.delete_copies(leaving)
    try:
        slurm.shrink(job_id, kept)
    except InputError as error:
        return _warn_of_spares(attempt, allocation, leaving, str(error))
    except NoAnswerError as error:
        attempt.warn(f"The job may still hold {short_list(leaving)}, but does not use them. {error}")
    else:
        print(f"attempt {attempt.number}: the job gives {short_list(leaving)} back, and keeps {len(kept)}")
        attempt.submission.record(NodesGivenBack(job_id=job_id, nodes=leaving, kept=kept))
        describe_nodes(os.environ, kept)
    pool.keep_only(kept)


def _warn_of_spares(attempt: Attempt, allocation: Allocation, nodes: Sequence[str], reason: str) -> None:
    allocation.warn_once(attempt, f"The job cannot give {short_list(nodes)} back, so it has more spares. {reason}")
