"""Runs a later submission's script inside this job. The old supervisor stays, in case the new one does not start."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress

from staffel.run import events
from staffel.run.directory import Submission
from staffel.run.files.journal import tail
from staffel.spec.notation import parse_seconds
from staffel.supervise.live_change import fallback
from staffel.system import processes

# After any of these events, the change's supervisor has decided what follows.
_FINAL_EVENTS = (events.Ended, events.HandedOver, events.Released, events.Terminated, events.Superseded, events.Left)


def run_nested(own: Submission, change: Submission, job_id: str | None, environment: Mapping[str, str]) -> int:
    """Run the change's script, and return its exit status. If the change is withdrawn, exec the script of `own`."""
    own.record(events.Superseded(job_id=job_id, by=change.number))
    print(f"Submission {change.number} takes over in this job.")
    is_told_to_end = False

    def pass_term(number: int, _frame: object) -> None:
        nonlocal is_told_to_end
        is_told_to_end = True
        process.send_signal(number)

    with nullcontext() if job_id else change.job_log(None).open("ab") as log:
        command = ["bash", str(change.script)]
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, preexec_fn=processes.die_with_parent
        )
    signal.signal(signal.SIGTERM, pass_term)
    is_stuck = not _starts_in_time(change, process)
    if is_stuck:
        process.kill()
    status = process.wait()
    if is_told_to_end:
        return 128 + signal.SIGTERM
    if not change.is_withdrawn and fallback.is_untrained_change(change) and not change.state().has(*_FINAL_EVENTS):
        last_line = "".join(tail(change.job_log(job_id), 1))
        how = "took longer than job.start_timeout" if is_stuck else f"ended with status {status}"
        fallback.withdraw(change, f"Its script {how}. The log ends: {last_line}")
    if change.is_withdrawn:
        sys.stdout.flush()
        os.execvpe("bash", ["bash", str(own.script)], dict(environment))
    return status if status >= 0 else 128 - status


def _starts_in_time(change: Submission, process: "subprocess.Popen[bytes]") -> bool:
    """Return whether the change's supervisor starts, or its script ends, within job.start_timeout."""
    until = time.monotonic() + parse_seconds(change.launch_spec().job.start_timeout)
    while not change.state().has(events.JobStarted, events.AttemptStarted, *_FINAL_EVENTS):
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
            break
        if time.monotonic() > until:
            return False
    return True
