"""Teuken at full width, with as many layers as fit, reaches 55% MFU in bf16 on an H100."""

from collections.abc import Iterator

from benchmarks.throughput import median_step_seconds
from gpu.checks import Result
from gpu.machine import Machine

_TARGET_MFU = 0.55
# The target is set for these GPUs of configs/gpus.yaml, which compute alike. Any other's MFU is only shown.
_TARGET_GPUS = ("h100-80gb", "h100-94gb", "h200-141gb")


def check(machine: Machine) -> Iterator[Result]:
    job = machine.teuken()
    plan, seconds = job.plan(), median_step_seconds(machine.timed_run(job), machine.timed_steps)
    # The plan's MFU has the step's arithmetic and the GPU's peak in it. Only the time differs.
    mfu = plan["mfu"] * plan["step_seconds"] / seconds
    has_target = plan["gpu"] in _TARGET_GPUS and job.spec.train.precision == "bf16"
    yield Result(
        mfu >= _TARGET_MFU if has_target else None,
        f"{job.spec.model.layers} layers on {plan['gpu']}: {job.spec.tokens_per_step / seconds:,.0f} tokens a second, "
        f"{mfu:.1%} MFU (planned {plan['mfu']:.1%}); target {_TARGET_MFU:.0%} on an H100",
    )
