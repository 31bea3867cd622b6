"""What a job's uploads, exports and archive copies share: they run beside the ranks, and must not slow them."""

import os
from contextlib import suppress

LOWEST_PRIORITY = 19


def as_a_rank(rank_command: list[str], module: str) -> list[str]:
    """Runs `module` in the ranks' own Python or image, without srun."""
    return [*rank_command[rank_command.index("-B") - 1 : -2], module]


def alone(task: str) -> dict[str, str]:
    """The variables with which `entry.py` and `rank.sh` start such a process."""
    return {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "STAFFEL_TASK": task}


def step_back() -> None:
    """On Linux this holds for the calling thread alone, and for what it starts."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, LOWEST_PRIORITY)
