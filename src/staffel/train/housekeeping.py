"""Sets a rank's process up: its collector, its allocator, and the libraries that it must not see."""

import ctypes
import gc
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_FROM_THE_HEAP, _MOST_KEPT = 1 << 25, 1 << 30


def collect_in_step() -> None:
    """Call it between steps. Left to itself, each rank pauses at another moment, and every other rank waits."""
    gc.collect()
    if gc.isenabled():
        gc.disable()
        # What the imports and the first step have made stays, so later rounds need not look at it.
        gc.freeze()


def hide_cuda_libraries() -> None:
    """For training on the CPU, before megatron is imported. It takes their kernels wherever they are installed."""
    for name in ("transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda"):
        sys.modules[name] = None  # type: ignore[assignment]


def keep_freed_memory() -> None:
    """For training on the CPU. glibc gives activations back to the kernel, which zeroes them for the next pass."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MOST_FROM_THE_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
