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
from staffel.train.world import Rank

_NVML_LIBRARY, _NVML_SUCCESS = "libnvidia-ml.so.1", 0


class StepMeters:
    """Measures this rank's times, and the memory and energy of all ranks."""

    def __init__(self, rank: Rank, clock: StepClock) -> None:
        self._rank, self._clock, submission = rank, clock, rank.attempt.submission
        peak_flops = submission.read("gpu")["tflops"] * 1e12 if submission.has("gpu") else math.nan
        self._seconds_at_peak = step_flops(rank.spec) / (rank.world_size * peak_flops)
        self._read_joules = _energy_counter(rank.device)
        self._joules = _or_nan(self._read_joules)
        self._started = self._ended = time.monotonic()
        self._data_seconds = 0.0
        if rank.device.type == "cuda":
            # The peak must not include the buffers of the device checks.
            torch.cuda.reset_peak_memory_stats(rank.device)

    def start_step(self) -> None:
        self._started = time.monotonic()

    def end_data_wait(self) -> None:
        self._data_seconds = time.monotonic() - self._started

    def end_step(self, batch_size: int) -> dict[str, Any]:
        """Return the step's costs as fields of its line of metrics. Collective."""
        before, self._joules = self._joules, _or_nan(self._read_joules)
        # The reduction waits for the GPU to finish the step, so it must come before the clocks are read.
        own_peak_bytes = _or_nan(lambda: _peak_bytes(self._rank.device))
        peak_bytes, joules = self._reduce_over_ranks(own_peak_bytes, self._joules - before)
        parts = self._clock.parts()
        between, self._ended = self._started - self._ended, time.monotonic()
        seconds, tokens = self._ended - self._started, batch_size * self._rank.spec.model.seq
        fields = {
            "step_seconds": seconds,
            "data_seconds": self._data_seconds,
            **{f"{name}_seconds": part for name, part in parts.items()},
            "between_seconds": between,
            "tokens_per_second": tokens / seconds,
            "mfu": self._seconds_at_peak * (tokens / self._rank.spec.tokens_per_step) / seconds,
            "peak_memory_gib": peak_bytes / 2**30,
            "energy_joules": joules,
        }
        return {name: round(value, 4) if math.isfinite(value) else None for name, value in fields.items()}

    def _reduce_over_ranks(self, peak_bytes: float, joules: float) -> tuple[float, float]:
        """Return the ranks' highest peak and total energy, in one collective. One rank's NaN makes a figure NaN."""
        values = torch.zeros(self._rank.world_size + 1, dtype=torch.float64)
        # A negative difference means that the energy counter was reset, so this step's energy is unknown.
        values[self._rank.number], values[-1] = peak_bytes, joules if joules >= 0 else math.nan
        values = values.to(self._rank.device, non_blocking=True)
        dist.all_reduce(values)
        values = values.cpu()
        return values[:-1].max().item(), values[-1].item()


def nvml_energy_counter(uuid: str) -> Callable[[], float]:
    """Return a function that reads a GPU's joules so far, or raise OSError if NVML is missing or lacks the GPU."""
    nvml, handle = ctypes.CDLL(_NVML_LIBRARY), ctypes.c_void_p()
    # Find the GPU by UUID, since NVML numbers all of a node's GPUs, and CUDA only the visible ones.
    name = f"GPU-{uuid.removeprefix('GPU-')}"
    status = nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(name.encode(), ctypes.byref(handle))
    if status != _NVML_SUCCESS:
        raise OSError(f"NVML does not open {name}: error {status}")

    def joules() -> float:
        millijoules = ctypes.c_uint64()
        status = nvml.nvmlDeviceGetTotalEnergyConsumption(handle, ctypes.byref(millijoules))
        return millijoules.value / 1000 if status == _NVML_SUCCESS else math.nan  # GPUs before Volta have no counter.

    return joules


def _energy_counter(device: torch.device) -> Callable[[], float]:
    if device.type == "cuda":
        with suppress(Exception):
            return nvml_energy_counter(str(torch.cuda.get_device_properties(device).uuid))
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
