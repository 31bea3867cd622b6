"""Runs a later submission's script inside this job. The old supervisor stays, in case the new one does not start."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress

from staffel.run.directory import Submission
from staffel.run.journal import tail
from staffel.spec.notation import parse_seconds
from staffel.supervise.live_change import fallback
from staffel.system import processes

# After one of these, the guest's supervisor has decided what follows.
_FINAL_EVENTS = {"ended", "handed_over", "released", "terminated", "superseded", "left"}


def run_nested(own: Submission, guest: Submission, job_id: str | None, environment: Mapping[str, str]) -> int:
    """Run the guest's script and return its exit status. If the guest is withdrawn, execute `own` script again."""
    own.record("superseded", job_id=job_id, by=guest.number)
    print(f"Submission {guest.number} takes over in this job.")
    is_told_to_end = False

    def pass_term(number: int, _frame: object) -> None:
        nonlocal is_told_to_end
        is_told_to_end = True
        process.send_signal(number)

    with nullcontext() if job_id else guest.job_log(None).open("ab") as log:
        command = ["bash", str(guest.script)]
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, preexec_fn=processes.die_with_parent
        )
    signal.signal(signal.SIGTERM, pass_term)
    is_stuck = not _comes_up(guest, process)
    if is_stuck:
        process.kill()
    status = process.wait()
    if is_told_to_end:
        return 128 + signal.SIGTERM
    seen = {event["event"] for event in guest.events()}
    if not guest.is_withdrawn and fallback.is_on_trial(guest) and not seen & _FINAL_EVENTS:
        last_line = "".join(tail(guest.job_log(job_id), 1))
        how = "took longer than job.start_timeout" if is_stuck else f"ended with status {status}"
        fallback.withdraw(guest, f"Its script {how}. The log ends: {last_line}")
    if guest.is_withdrawn:
        sys.stdout.flush()
        os.execvpe("bash", ["bash", str(own.script)], dict(environment))
    return status if status >= 0 else 128 - status


def _comes_up(guest: Submission, process: "subprocess.Popen[bytes]") -> bool:
    """Return whether the guest's supervisor starts, or its script ends, within job.start_timeout."""
    until = time.monotonic() + parse_seconds(guest.launch_spec().job.start_timeout)
    while not any(event["event"] in ("job", "attempt", *_FINAL_EVENTS) for event in guest.events()):
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
            break
        if time.monotonic() > until:
            return False
    return True
