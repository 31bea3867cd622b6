"""Sets a rank's process up: its collector, its allocator, and the libraries that it must not see."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_FROM_THE_HEAP, _MOST_KEPT = 1 << 25, 1 << 30


@contextmanager
def importing() -> Iterator[None]:
    """Around the import of torch and megatron, which every start and restart waits for."""
    # Modules make hardly any garbage, and the collector would search them again and again.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_in_step() -> None:
    """Call it between steps. Left to itself, each rank pauses at another moment, and every other rank waits."""
    gc.collect()
    if gc.isenabled():
        gc.disable()
        # What the first step has made stays, so later rounds need not look at it.
        gc.freeze()


def keep_freed_memory() -> None:
    """For training on the CPU. glibc gives activations back to the kernel, which zeroes them for the next pass."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MOST_FROM_THE_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
