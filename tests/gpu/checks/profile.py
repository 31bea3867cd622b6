"""One step of Teuken is traced, and the trace and its top kernels are left in the folder of --out."""

import gzip
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from gpu import trace
from gpu.checks import Result
from gpu.machine import Machine
from support import events

_TRACED_STEP = 4


def check(machine: Machine) -> Iterator[Result]:
    job = machine.teuken().changed("profile.tool=torch", f"profile.steps={_TRACED_STEP}")
    run = job.train_until("profile", lambda run: events(run, "profiled") or len(run.metrics.read()) > _TRACED_STEP)
    assert events(run, "profiled"), f"The trainer wrote no trace. Its warnings: {events(run, 'warning')}"
    path = Path(shutil.copy(events(run, "profiled")[0]["path"], machine.out / "trace.json.gz"))
    kernels = trace.kernels_in(json.loads(gzip.decompress(path.read_bytes())), on_gpu=machine.on_gpu)
    assert kernels, "The trace holds no kernels. CUPTI may be missing, or not allowed on this machine."

    untraced = run.metrics.read()[_TRACED_STEP - 2]
    phases = ", ".join(f"{key.removesuffix('_seconds')} {it}" for key, it in untraced.items() if "_seconds" in key)
    summary = trace.by_kind(kernels)
    sections = [f"{' '.join(job.overrides)}\nSeconds of the step before the traced one: {phases}", summary]
    sections += [trace.by_name(kernels), trace.longest_waits(kernels)]
    (machine.out / "kernels.txt").write_text("\n\n".join(sections) + "\n")
    yield Result(True, f"{job.spec.model.layers} layers: wrote kernels.txt and {path.name}\n{summary}")
