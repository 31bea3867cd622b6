"""A GPU's energy counter, from the NVML library that comes with NVIDIA's driver."""

import ctypes
import math

_LIBRARY = "libnvidia-ml.so.1"
_SUCCESS = 0


class EnergyCounter:
    """Found by UUID, since NVML numbers all of a node's GPUs, and CUDA only the visible ones."""

    def __init__(self, uuid: str) -> None:
        """Raises OSError where there is no library, or it does not know the GPU."""
        self._nvml, self._handle = ctypes.CDLL(_LIBRARY), ctypes.c_void_p()
        name = f"GPU-{uuid.removeprefix('GPU-')}"
        status = self._nvml.nvmlInit_v2()
        status = status or self._nvml.nvmlDeviceGetHandleByUUID(name.encode(), ctypes.byref(self._handle))
        if status != _SUCCESS:
            raise OSError(f"NVML does not open {name}: error {status}")

    def joules(self) -> float:
        """Since the driver was loaded. NaN where the GPU does not say, as before Volta."""
        millijoules = ctypes.c_uint64()
        status = self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle, ctypes.byref(millijoules))
        return millijoules.value / 1000 if status == _SUCCESS else math.nan
