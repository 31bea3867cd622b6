"""The peak memory is within 5% of the plan's, for Teuken at full width with as many layers as fit."""

from collections.abc import Iterator

from gpu.checks import Result
from gpu.machine import Machine
from support import series

_TOLERANCE = 0.05


def check(machine: Machine) -> Iterator[Result]:
    job = machine.teuken()
    planned, measured = job.plan()["memory_gib"][0], max(series(machine.timed_run(job), "peak_memory_gib"))
    text = f"{job.spec.model.layers} layers: planned {planned:.2f} GiB, measured {measured:.2f}"
    yield machine.on_gpu_only(abs(planned / measured - 1) <= _TOLERANCE, f"{text}; allowed {_TOLERANCE:.0%}")
