"""Ten losses on the GPU match the CPU's, in fp32, in bf16 with torch.compile, and with Transformer Engine."""

from collections.abc import Iterator

from gpu.checks import Result
from gpu.machine import Machine
from support import largest_gap, series

_STEPS = 10
_TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2}


def check(machine: Machine) -> Iterator[Result]:
    reference = machine.small("site.node.gpus=0", "train.precision=fp32").train("parity-cpu", _STEPS)
    cases = [("torch", "fp32"), ("torch", "bf16")] + [("transformer_engine", "bf16")] * machine.has_transformer_engine
    for kernels, precision in cases:
        compiles = precision == "bf16"
        job = machine.small(f"train.kernels={kernels}", f"train.precision={precision}", f"train.compile={compiles}")
        run = job.train(f"parity-{kernels}-{precision}", _STEPS)
        gap, allowed = largest_gap(series(run)[:_STEPS], series(reference)[:_STEPS]), _TOLERANCES[precision]
        text = f"{kernels} kernels, {precision}: {_STEPS} losses within {gap:.1e} of the CPU's in fp32"
        yield Result(gap <= allowed, f"{text}; allowed {allowed:g}")
        # The trainer goes on without torch.compile where that fails, and the losses would not show it.
        for line in run.rank_log(run.last_attempt(), 0).read_text().splitlines():
            if "torch.compile does not work" in line or "WON'T CONVERT" in line:
                yield Result(False, line)
