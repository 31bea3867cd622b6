"""Raises the limit on open files. Rank 0 holds a socket for every rank, and the supervisor one for every node."""

import resource

from staffel.errors import InputError

# This many descriptors are reserved for libraries, data files, GPU devices and other sockets.
_OTHER_FILES = 256
# Some hard limits are a billion, and programs that close every possible descriptor would then take minutes.
_HIGHEST_SOFT_LIMIT = 1 << 20


def raise_open_file_limit() -> None:
    """Raise this process's soft limit to its hard limit. Child processes inherit it, in a container too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _HIGHEST_SOFT_LIMIT)), hard))


def require_sockets(count: int, holder: str, peer: str) -> None:
    """Raise InputError if the hard limit is too low for `count` sockets. `holder` and `peer` word the message."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < count + _OTHER_FILES:
        raise InputError(
            f"The hard limit on open files (ulimit -Hn) is {hard}, and {holder} needs {count + _OTHER_FILES}: "
            f"one for each {peer}, and {_OTHER_FILES} for other files. Remove any `ulimit -n` from job.setup and your "
            f"shell's start-up files, ask the site to raise the limit, or use fewer {peer}s."
        )
