"""Forks processes that move only when the state machine lets them."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

from staffel.cluster.scheduler import slurm

# A sleep takes no time, and moves the process's clocks by this multiple, so that its timeouts are soon over.
_CLOCK_SPEED = 20
_link = None


class Actor:
    """A process that runs `work`, and pauses at each sleep and each call to Slurm.

    `request` is what it waits for: a call to Slurm, or None in a pause. `status` is set once it has ended.
    """

    def __init__(self, work, log, variables):
        self.log, self.request, self.answer, self.status, self.crash = log, None, None, None, None
        self.has_moved = False
        self._connection, child_end = multiprocessing.Pipe()
        self._pid = os.fork()
        if not self._pid:
            _act(work, child_end, log, variables)
        child_end.close()

    def move(self, on_note, *, terminate=False):
        """Send the process its answer, and wait until it pauses again or ends."""
        self._connection.send((self.answer, terminate))
        self.request, self.answer, self.has_moved = None, None, True
        while True:
            assert self._connection.poll(120), f"A process hangs. Its log is {self.log}."
            try:
                kind, content = self._connection.recv()
            except EOFError:
                kind, content = "exit", (-signal.SIGTERM, None)
            if kind == "note":
                on_note(self, **content)
                continue
            if kind == "exit":
                self.status, self.crash = content
                self.kill()
            self.request = content if kind == "slurm" else None
            return

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._connection.close()
        self.status = -signal.SIGKILL if self.status is None else self.status


def note(**content):
    """In an actor, tell the state machine something without pausing."""
    _link.send(("note", content))


def pause(kind="pause", content=None):
    """In an actor, wait until the state machine lets it move, and return the answer."""
    _link.send((kind, content))
    answer, terminate = _link.recv()
    if terminate:
        signal.raise_signal(signal.SIGTERM)
    return answer


def _act(work, connection, log, variables):
    global _link
    _link, status, crash = connection, 1, None
    try:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(descriptor, stream)
        os.environ.update(variables)
        _take_over_time_and_slurm()
        connection.recv()
        status = work()
    except SystemExit as end:
        status = end.code
    except BaseException:
        crash = traceback.format_exc()
    sys.stdout.flush()
    connection.send(("exit", (status or 0, crash)))
    os._exit(0)


def _take_over_time_and_slurm():
    real_sleep, real_time, real_monotonic, ahead = time.sleep, time.time, time.monotonic, [0.0]

    def sleep(seconds):
        if threading.current_thread() is not threading.main_thread():
            return real_sleep(seconds)
        ahead[0] += seconds * _CLOCK_SPEED
        return pause()

    def ask(command, text="", environment=None):
        claim = (environment or {}).get("STAFFEL_SUBMISSION")
        answer = pause("slurm", (command, claim))
        if isinstance(answer, Exception):
            raise answer
        return subprocess.CompletedProcess(command, 0, answer, "")

    time.sleep, slurm._ask = sleep, ask
    time.time, time.monotonic = lambda: real_time() + ahead[0], lambda: real_monotonic() + ahead[0]
