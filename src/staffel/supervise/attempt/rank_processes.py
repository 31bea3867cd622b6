# OLD API: use staffel.cluster.scheduler.rank_processes.SrunStep, and delete this file.
from typing import Any

from staffel.cluster.rank_command import RankCommand
from staffel.cluster.scheduler.rank_processes import SrunStep


def Step(attempt: Any, srun: list[str], environment: dict[str, str], nodes: list[str]) -> SrunStep:
    command = RankCommand(tuple(srun))
    return SrunStep(attempt, command, environment, nodes, attempt.submission.spec().job.ranks_per_node)
