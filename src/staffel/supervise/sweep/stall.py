"""Tells the user that a sweep has stalled: runs still wait for their turn, and no job is left to start them."""

import shlex
from contextlib import suppress

from staffel.errors import StorageError
from staffel.run import events
from staffel.run.directory import Submission
from staffel.run.sweep import Member, Sweep, awaits_turn
from staffel.supervise.job.outcome import Outcome, notify
from staffel.supervise.sweep import turns


def way_out(sweep: Sweep) -> str:
    return f"`staffel sweep {shlex.quote(str(sweep.path))}` starts it."


def why_it_waits(sweep: Sweep, member: Member) -> str:
    if turns.has_its_start(sweep, member):
        return f"It waits for its turn in the sweep {sweep.name}, which runs {sweep.max_jobs} at a time."
    return f"It waits for {member.parent} to save step {member.branch_step:,}."


def stranded_outcome(sweep: Sweep, member: Member, submission: Submission) -> Outcome:
    """Return the state of a waiting run in a stalled sweep, with sbatch's refusal if there was one."""
    refusal = submission.state().last(events.Warned)
    reason = refusal.message if refusal else why_it_waits(sweep, member)
    return Outcome("stopped", "unknown", f"{reason} The sweep has no job left that would start it. {way_out(sweep)}")


def notify_of_stall(sweep: Sweep) -> None:
    """Run `notify.command` for the first run that still waits, if any. The caller knows that no run is under way."""
    for member in () if sweep.stop_file.exists() else sweep.members:
        run = sweep.run(member)
        with suppress(StorageError, OSError):
            last = run.last_submission()
            if last and awaits_turn(last) and last.is_ours and not run.stop_file.exists():
                return notify(last, stranded_outcome(sweep, member, last))
    return None
