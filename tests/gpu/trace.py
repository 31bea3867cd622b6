"""Summarises a trace of torch's profiler: which kernels take the step's time, and where the device waits."""

import dataclasses
import re
from collections import Counter, defaultdict

_ON_GPU, _ON_CPU = {"kernel", "gpu_memcpy", "gpu_memset"}, {"cpu_op"}
# A kernel is of the first kind whose pattern its name has. Attention's kernels are built from CUTLASS too.
_KINDS = {
    "communication": r"nccl|c10d",
    "compiled": r"^triton_",
    "attention": r"flash|fmha|sdpa|attention",
    "matrix products": r"gemm|nvjet|cutlass|xmma|aten::(add|b|badd)?mm",
    "optimizer": r"adam|multi_tensor|foreach",
    "copies and casts": r"memcpy|memset|copy",
    "other": r"",
}


@dataclasses.dataclass
class Kernel:
    name: str
    start_ms: float
    end_ms: float
    own_ms: float  # Without the operators that it calls. On a GPU there are none.

    @property
    def kind(self) -> str:
        return next(kind for kind, pattern in _KINDS.items() if re.search(pattern, self.name, re.IGNORECASE))


def kernels_in(trace: dict, *, on_gpu: bool) -> list[Kernel]:
    """Return the GPU's kernels and copies in the order of their start, or in a rehearsal the CPU's operators."""
    wanted = [event for event in trace["traceEvents"] if event.get("cat") in (_ON_GPU if on_gpu else _ON_CPU)]
    kernels, callers_by_thread = [], defaultdict(list)
    for event in sorted(wanted, key=lambda event: (event["ts"], -event["dur"])):
        kernel = Kernel(event["name"], event["ts"] / 1e3, (event["ts"] + event["dur"]) / 1e3, event["dur"] / 1e3)
        callers = callers_by_thread[event["tid"]]
        while callers and callers[-1].end_ms < kernel.end_ms:
            callers.pop()
        if callers:
            callers[-1].own_ms -= event["dur"] / 1e3
        callers.append(kernel)
        kernels.append(kernel)
    return kernels


def by_kind(kernels: list[Kernel]) -> str:
    """Tabulate the time of each kind of kernel, and the idle time. Streams overlap, so the sum may pass 100%."""
    times = Counter({"idle": sum(wait_ms for wait_ms, _, _ in _waits(kernels))})
    for kernel in kernels:
        times[kernel.kind] += kernel.own_ms
    rows = [f"{ms:10.2f} {ms / _span_ms(kernels):6.1%}  {kind}" for kind, ms in times.most_common()]
    return "\n".join([f"{'ms':>10} {'share':>6}  kind", *rows])


def by_name(kernels: list[Kernel], top: int = 50) -> str:
    times, calls, span_ms = Counter(), Counter(kernel.name for kernel in kernels), _span_ms(kernels)
    for kernel in kernels:
        times[kernel.name] += kernel.own_ms
    rows = [f"{ms:10.2f} {ms / span_ms:6.1%} {calls[name]:6}  {name[:240]}" for name, ms in times.most_common(top)]
    return "\n".join([f"{'ms':>10} {'share':>6} {'calls':>6}  kernel", *rows])


def longest_waits(kernels: list[Kernel], top: int = 15) -> str:
    """Tabulate the longest times in which no kernel ran, which is where the host holds the device up."""
    rows = [
        f"{wait_ms:10.2f} {before.end_ms - kernels[0].start_ms:10.1f}  {before.name[:100]} -> {after.name[:100]}"
        for wait_ms, before, after in sorted(_waits(kernels), key=lambda wait: -wait[0])[:top]
    ]
    return "\n".join([f"{'idle ms':>10} {'at ms':>10}  between", *rows])


def _span_ms(kernels: list[Kernel]) -> float:
    return max(kernel.end_ms for kernel in kernels) - kernels[0].start_ms


def _waits(kernels: list[Kernel]) -> list[tuple[float, Kernel, Kernel]]:
    waits, latest = [], kernels[0]
    for kernel in kernels[1:]:
        if kernel.start_ms > latest.end_ms:
            waits.append((kernel.start_ms - latest.end_ms, latest, kernel))
        latest = max(latest, kernel, key=lambda each: each.end_ms)
    return waits
