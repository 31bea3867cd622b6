"""Tunes the garbage collector and the allocator of a rank's process."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_THRESHOLD_BYTES, _TRIM_THRESHOLD_BYTES = 1 << 25, 1 << 30


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector while torch and megatron are imported, which every start and restart waits for."""
    # Modules make hardly any garbage, and the collector would search them again and again.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_garbage() -> None:
    """Collect garbage between steps, and never else. Otherwise each rank pauses at another time, and all wait."""
    gc.collect()
    if gc.isenabled():
        gc.disable()
        # What the first step has made stays, so later rounds need not look at it.
        gc.freeze()


def keep_freed_memory() -> None:
    """Have glibc keep freed activations when training on the CPU, or the kernel zeroes them anew for each pass."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
