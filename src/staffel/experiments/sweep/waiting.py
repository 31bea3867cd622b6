"""Waits for a sweep's end, and meanwhile starts the runs whose turn comes."""

import time
from collections.abc import Callable
from contextlib import suppress

from staffel.errors import NoAnswerError, StaffelError
from staffel.experiments.sweep.starting import Starter
from staffel.report.status.polling import SlurmAnswerCache
from staffel.report.submission_status import SubmissionStatus, query_status
from staffel.run.sweep import Sweep
from staffel.supervise.sweep.stall import notify_of_stall

_LOCAL_PAUSE_SECONDS, _SLURM_PAUSE_SECONDS, _ROUND_SECONDS = 0.2, 1, 30


def read_statuses(sweep: Sweep, answers: SlurmAnswerCache | None = None) -> dict[str, SubmissionStatus]:
    """Return the status of each run that exists, by its member's name."""
    runs = {member.name: sweep.run(member) for member in sweep.members}
    with (answers or SlurmAnswerCache()).answers_for(runs.values()).reused():
        return {name: query_status(last) for name, run in runs.items() if (last := run.last_submission())}


def await_end(
    sweep: Sweep, starter: Starter | None, on_change: Callable[[str, SubmissionStatus], None] = lambda *_: None
) -> list[StaffelError]:
    """Return once no run has a job and none can start, with the reasons why any could not.

    `on_change` gets a run's name and status whenever its state changes. Without a `starter`, no run is started.
    """
    answers, next_round = SlurmAnswerCache(), 0.0
    seen = {name: _stage(status) for name, status in read_statuses(sweep, answers).items()}
    while True:
        statuses = read_statuses(sweep := Sweep.open(sweep.path), answers)
        changed = [name for name, status in statuses.items() if seen.get(name) != _stage(status)]
        for name in changed:
            seen[name] = _stage(statuses[name])
            on_change(name, statuses[name])
        is_idle = not any(_has_job(status) for status in statuses.values())
        if not starter and is_idle:
            return []
        if starter and (is_idle or changed or not starter.on_slurm or time.monotonic() > next_round):
            next_round = time.monotonic() + _ROUND_SECONDS
            with suppress(NoAnswerError):
                done = starter.start_due()
                # Another process may have started a run since the statuses were read.
                is_over = is_idle and not done.started and not starter.processes
                if is_over and not any(map(_has_job, read_statuses(sweep).values())):
                    if not starter.jobs_start_runs:
                        notify_of_stall(sweep)
                    return done.refusals
        time.sleep(_LOCAL_PAUSE_SECONDS if starter and not starter.on_slurm else _SLURM_PAUSE_SECONDS)


def _has_job(status: SubmissionStatus) -> bool:
    return status.has_job or status.state == "unknown"


def _stage(status: SubmissionStatus) -> tuple[str, bool]:
    return status.state, status.waits_for_turn
