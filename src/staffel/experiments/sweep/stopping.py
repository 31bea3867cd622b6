"""Stops a sweep: no further run starts, and those with a job save and end."""

from contextlib import suppress
from dataclasses import dataclass, field

from staffel.errors import NoAnswerError, StaffelError, explained
from staffel.run.sweep import Sweep, awaits_turn
from staffel.submit.existing_run.stopping import stop_run
from staffel.supervise.sweep import turns


@dataclass
class SweepStop:
    """What a stop has found."""

    running: int = 0
    queued: int = 0
    waiting: int = 0
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # Of the runs that may go on.


def stop_sweep(sweep: Sweep) -> SweepStop:
    result = SweepStop()
    # A colleague may write to shared runs and not to their sweep. Each waiting run is then stopped by itself.
    with suppress(OSError):
        sweep.stop_file.touch()
    # Whoever is starting a run just now gets done with it first, so that its job is found below.
    with suppress(NoAnswerError, OSError), turns.locked(sweep) as current:
        sweep = current
    with_jobs = _names_with_jobs(sweep)
    # The runs without a job come first, so that none takes the place of one that is stopped.
    for member in sorted(sweep.members, key=lambda member: member.name in with_jobs):
        run = sweep.run(member)
        try:
            if not (last := run.last_submission()):
                continue
            if awaits_turn(last) and member.name not in with_jobs:
                if not sweep.stop_file.exists():
                    stop_run(run)
                result.waiting += 1
                continue
            stop = stop_run(run)
        except (StaffelError, OSError) as error:
            result.failures.append(f"{member.name}: {explained(error)}")
            continue
        result.running += stop.before.state == "running"
        result.queued += stop.before.state == "queued"
        result.warnings += [f"{member.name}: {stop.warning}"] if stop.warning else []
    return result


def _names_with_jobs(sweep: Sweep) -> set[str]:
    """Return the members that have a job, which one may have without its events showing it yet."""
    with suppress(StaffelError, OSError):
        first = next(filter(None, (sweep.run(member).last_submission() for member in sweep.members)), None)
        if first and first.launch_spec().on_slurm:
            return set(turns.jobs_by_run(sweep))
    return set()
