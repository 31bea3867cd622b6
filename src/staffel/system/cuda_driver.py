"""Asks NVIDIA's driver library which CUDA it supports, and says what to do about a driver that is too old.

It needs only the standard library, since it runs before torch is imported. The facts are from NVIDIA's guide
"CUDA Compatibility" (docs.nvidia.com/deploy/cuda-compatibility), as of December 2026.
"""

import ctypes

# The first driver branch of each major release of CUDA. Any minor release runs on that branch and on later ones.
FIRST_BRANCH = {11: 450, 12: 525, 13: 580}
_LIBRARY = "libcuda.so.1"


def supported_cuda() -> tuple[int, int] | None:
    """Return the newest CUDA release that the first libcuda on the library path supports, or None without one."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if status else (version.value // 1000, version.value % 1000 // 10)


def initialise() -> int:
    """Initialise the first libcuda on the library path, and return its `CUresult`."""
    return ctypes.CDLL(_LIBRARY).cuInit(0)


def remedy(driver_cuda_major: int) -> str:
    """Return the ways out for a torch that was built for a newer CUDA than the driver supports."""
    return (
        f"Use an image or a job.python whose torch was built for CUDA {driver_cuda_major} "
        "(`staffel image build IMAGE.sif --base` takes an older base), or ask the centre for a newer driver. "
        "On data-centre GPUs, an image with NVIDIA's cuda-compat package also works, if that supports this driver."
    )
