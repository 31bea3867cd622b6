"""Finds how much memory this process may still take."""

import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def available_bytes(root: Path = Path("/")) -> int:
    """Return the least of the machine's available memory and the limits of a job or a login session."""
    found = re.search(r"^MemAvailable: +(\d+) kB", (root / "proc/meminfo").read_text(), re.MULTILINE)
    assert found
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    own_limits = [] if address_space == resource.RLIM_INFINITY else [address_space]
    return min([int(found[1]) * 1024, *own_limits, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of those around it, in cgroup v2 or v1."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(path.lstrip("/"))
            for group in (own, *own.parents):
                # In v2, a group without a limit says `max`.
                with suppress(OSError, ValueError):
                    yield int((root / "sys/fs/cgroup" / controllers / group / name).read_text())
