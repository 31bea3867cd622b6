"""Starts a job's supervisor, `supervise SUBMISSION RANK_COMMAND...`, or an agent, `supervise --agent SUBMISSION`."""

import io
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


class _Log(io.FileIO):
    """The job's log. It drops what it cannot write, so that a full disk does not keep the run from ending properly."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def _inherited() -> dict[str, str]:
    """Return the environment that the job started with, which its script saved before changing it."""
    with os.fdopen(int(os.environ.pop("STAFFEL_INHERITED")), "rb") as snapshot:
        entries = [os.fsdecode(entry).partition("=") for entry in snapshot.read().split(b"\0")]
    return {name: value for name, _, value in entries if name}


if __name__ == "__main__":
    # This file is run by its path, so that the ranks inherit no PYTHONPATH from the supervisor.
    sys.path[0] = str(Path(__file__).parents[2])
    sys.stdout = io.TextIOWrapper(_Log(1, "w", closefd=False), "utf-8", "backslashreplace", line_buffering=True)
    from staffel.run import sharing
    from staffel.run.directory import Submission

    submission = Submission.of_this_job(Path(sys.argv[2 if sys.argv[1] == "--agent" else 1]))
    os.environ.update(submission.claim_variables)
    sharing.set_umask(submission.run)
    if sys.argv[1] == "--agent":
        from staffel.supervise.agents.agent_main import serve

        serve(submission)
    else:
        from staffel.supervise.job.supervisor import supervise

        sharing.repair_permissions(submission.run)
        sys.exit(supervise(submission, sys.argv[2:], _inherited()))
