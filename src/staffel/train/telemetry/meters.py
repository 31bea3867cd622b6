"""Measures what each step costs in time, memory and energy."""

import ctypes
import math
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from staffel.models.parameters import step_flops
from staffel.train.telemetry.stopwatch import StepClock
from staffel.train.world import RankContext

_NVML_LIBRARY, _NVML_SUCCESS = "libnvidia-ml.so.1", 0


class StepMeters:
    """Measures this rank's times, and the memory and energy of all ranks."""

    def __init__(self, context: RankContext, clock: StepClock) -> None:
        submission, world = context.attempt.submission, context.world
        self._spec, self._world, self._clock = context.spec, world, clock
        peak_flops = submission.read("gpu")["tflops"] * 1e12 if submission.has("gpu") else math.nan
        self._seconds_at_peak = step_flops(self._spec) / (world.size * peak_flops)
        self._read_joules = _energy_counter(world.device)
        self._joules = _or_nan(self._read_joules)
        self._started = self._ended = time.monotonic()
        self._data_seconds = 0.0
        if world.device.type == "cuda":
            # The node checks' buffers are not the training's.
            torch.cuda.reset_peak_memory_stats(world.device)

    def start_step(self) -> None:
        self._started = time.monotonic()

    def end_data_wait(self) -> None:
        self._data_seconds = time.monotonic() - self._started

    def end_step(self, batch_size: int) -> dict[str, Any]:
        """Return the step's costs as fields of its line of metrics. Collective."""
        before, self._joules = self._joules, _or_nan(self._read_joules)
        # This waits for a GPU to end the step, and so comes before the clocks.
        peak_bytes, joules = self._reduce_over_ranks(
            _or_nan(lambda: _peak_bytes(self._world.device)), self._joules - before
        )
        parts = self._clock.parts()
        between, self._ended = self._started - self._ended, time.monotonic()
        seconds, tokens = self._ended - self._started, batch_size * self._spec.model.seq
        fields = {
            "step_seconds": seconds,
            "data_seconds": self._data_seconds,
            **{f"{name}_seconds": part for name, part in parts.items()},
            "between_seconds": between,
            "tokens_per_second": tokens / seconds,
            "mfu": self._seconds_at_peak * (tokens / self._spec.tokens_per_step) / seconds,
            "peak_memory_gib": peak_bytes / 2**30,
            "energy_joules": joules,
        }
        return {name: round(value, 4) if math.isfinite(value) else None for name, value in fields.items()}

    def _reduce_over_ranks(self, peak_bytes: float, joules: float) -> tuple[float, float]:
        """Return the ranks' highest peak and total energy, in one collective. One rank's NaN makes a figure NaN."""
        values = torch.zeros(self._world.size + 1, dtype=torch.float64)
        # A counter that has been reset says nothing about this step.
        values[self._world.rank], values[-1] = peak_bytes, joules if joules >= 0 else math.nan
        values = values.to(self._world.device, non_blocking=True)
        dist.all_reduce(values)
        values = values.cpu()
        return values[:-1].max().item(), values[-1].item()


class EnergyCounter:
    """Reads a GPU's energy from NVML. It goes by UUID, since NVML also numbers the GPUs that CUDA hides."""

    def __init__(self, uuid: str) -> None:
        """Open the GPU, or raise OSError if the driver's library is missing or does not know it."""
        self._nvml, self._handle = ctypes.CDLL(_NVML_LIBRARY), ctypes.c_void_p()
        name = f"GPU-{uuid.removeprefix('GPU-')}"
        status = self._nvml.nvmlInit_v2()
        status = status or self._nvml.nvmlDeviceGetHandleByUUID(name.encode(), ctypes.byref(self._handle))
        if status != _NVML_SUCCESS:
            raise OSError(f"NVML does not open {name}: error {status}")

    def joules(self) -> float:
        """Return the energy used since the driver was loaded, or NaN if the GPU does not say, as before Volta."""
        millijoules = ctypes.c_uint64()
        status = self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle, ctypes.byref(millijoules))
        return millijoules.value / 1000 if status == _NVML_SUCCESS else math.nan


def _energy_counter(device: torch.device) -> Callable[[], float]:
    if device.type == "cuda":
        with suppress(Exception):
            return EnergyCounter(str(torch.cuda.get_device_properties(device).uuid)).joules
    return lambda: math.nan


def _peak_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _or_nan(meter: Callable[[], float]) -> float:
    """Return the meter's reading, or NaN if it fails. A broken meter must not end a run."""
    try:
        return meter()
    except Exception:
        return math.nan
