"""Identifies this machine's processes despite reused pids, and ties a child's life to its parent's."""

import ctypes
import signal
import socket
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def identity(pid: int) -> dict[str, Any] | None:
    """Return a process's host, pid and start time, or None if it is gone. A zombie still has them."""
    fields = _stat(pid)
    return {"host": socket.gethostname(), "pid": pid, "started_ticks": int(fields[19])} if fields else None


def state(known: dict[str, Any]) -> str | None:
    """Return the state letter of the process with this identity, such as T for stopped, or None once it has ended."""
    fields = _stat(known["pid"])
    return fields[0] if fields and fields[0] not in "ZX" and int(fields[19]) == known["started_ticks"] else None


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _stat(pid: int) -> list[str] | None:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
