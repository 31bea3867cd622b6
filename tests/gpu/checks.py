"""Parity with the CPU, an exact resume, memory against the plan, and speed, on one GPU.

With --cpu it rehearses on small shapes, where memory and speed are shown and not judged.
"""

import argparse
import dataclasses
import importlib.util
import subprocess
import sys
import tempfile
import time
import traceback
from functools import cached_property, partial
from pathlib import Path

from benchmarks.pairs import in_turn, show
from benchmarks.throughput import baseline_seconds, staffel_seconds
from support import bare, events, largest_gap, series

from staffel.plan.memory import needed_gib, stage_memory
from staffel.plan.parameters import step_flops
from staffel.spec.schema import Checkpoint, Model, Optim

SMALL = Model(layers=2, hidden=128, ffn=320, heads=4, query_groups=2, head_dim=32, vocab=1000, seq=128, init_std=0.05)
# Dense bf16, by the data sheets. configs/gpus.yaml would need a YAML reader.
PEAK_TFLOPS = {"H100": 989, "H200": 989, "A100": 312}
# In the baseline at Teuken's width, counted and not measured: the embedding with its state and the logits, and a layer.
BASELINE_GIB, BASELINE_LAYER_GIB = 36, 7
# A GPU's steps hardly vary, and each pair takes a minute and a half to start.
PAIRS = 1


class Checks:
    def __init__(self, directory, on_gpu):
        self.directory, self.on_gpu = directory, on_gpu

    def parity(self):
        """fp32 without torch.compile and bf16 with it, and Transformer Engine where it is installed."""
        on_cpu = series(self._train("cpu", self._small(on_gpu=False), 10))[:10]
        cases = [("torch", "fp32", 1e-4), ("torch", "bf16", 3e-2)]
        if self.on_gpu and importlib.util.find_spec("transformer_engine"):
            cases.append(("transformer_engine", "bf16", 3e-2))
        for kernels, precision, allowed in cases:
            compiles = self.on_gpu and precision == "bf16"
            spec = self._small(on_gpu=self.on_gpu, kernels=kernels, precision=precision, compile=compiles)
            gap = largest_gap(series(self._train(kernels + precision, spec, 10))[:10], on_cpu)
            yield (
                gap <= allowed,
                f"{kernels}, {precision}: ten losses within {gap:.1e} of the CPU's; allowed {allowed:g}",
            )

    def resume(self):
        spec = self._small(on_gpu=self.on_gpu, deterministic=True)
        spec.model, spec.checkpoint = dataclasses.replace(SMALL, dropout=0.1), Checkpoint(every_steps=5)
        killed = bare.train(spec, self.directory / "resumed", lambda run: events(run, "saved"))
        steps = len(series(killed)) + 10
        resumed, whole = (self._train(name, spec, steps) for name in ("resumed", "whole"))
        is_same = series(resumed)[:steps] == series(whole)[:steps]
        yield (
            is_same,
            f"killed, and resumed from step {events(resumed, 'resumed')[0]['step']}: {steps} losses, with dropout",
        )

    def memory(self):
        spec, run = self._deepest
        planned, measured = stage_memory(spec)[0].gib, max(series(run, "peak_memory_gib"))
        text = f"{spec.model.layers} layers: planned {planned:.2f} GiB, measured {measured:.2f}"
        yield abs(planned / measured - 1) <= 0.05 if self.on_gpu else None, text

    def speed(self):
        spec, run = self._deepest
        seconds = sorted(series(run, "step_seconds")[1:4])[1]
        tflops = step_flops(spec) / seconds / 1e12
        peak = next(
            (rate for name, rate in PEAK_TFLOPS.items() if name in self._gpu[0] and "PCIe" not in self._gpu[0]), None
        )
        text = f"{spec.model.layers} layers: {tflops:.4g} TFLOP/s" + (
            f", {tflops / peak:.1%} MFU; wanted 55%" if peak else ""
        )
        yield peak and tflops / peak >= 0.55, text
        spec = self._wide(max(1, int((self._gpu[1] - BASELINE_GIB) / BASELINE_LAYER_GIB)))
        measures = [
            partial(staffel_seconds, spec, self.directory),
            partial(baseline_seconds, "megatron", spec, self.directory),
        ]
        ratio = show("against megatron", *in_turn(measures, PAIRS))
        yield (
            ratio >= 1.25 if self.on_gpu else None,
            f"{spec.model.layers} layers: {ratio:.2f} times the baseline; wanted 1.25",
        )

    @cached_property
    def _deepest(self):
        specs = map(self._wide, range(32, 0, -1))
        spec = next(each for each in specs if needed_gib(each, stage_memory(each)[0].gib) <= self._gpu[1])
        return spec, self._train("deepest", spec, 4)

    @cached_property
    def _gpu(self):
        """Its name and GiB. From another process, so that this one holds none of its memory."""
        if not self.on_gpu:
            return "CPU", 1
        code = "import torch; print(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1] / 2**30, sep='|')"
        name, gib = subprocess.check_output([sys.executable, "-c", code], text=True).split("|")
        return name, float(gib)

    def _wide(self, layers):
        model = bare.TEUKEN if self.on_gpu else bare.NARROW_TEUKEN
        return bare.local_spec(dataclasses.replace(model, layers=layers), on_gpu=self.on_gpu)

    def _small(self, **options):
        return dataclasses.replace(bare.local_spec(SMALL, **options), optim=Optim(lr=3e-3, decay_steps=1000))

    def _train(self, name, spec, steps):
        return bare.train(spec, self.directory / name, bare.has_done(steps))


def main():
    names = ("parity", "resume", "memory", "speed")
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(names)}")
    options, started, has_passed = parser.parse_args(), time.monotonic(), True
    if unknown := set(options.checks) - set(names):
        parser.error(f"there is no check called {unknown.pop()}")
    if not options.cpu and subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]):
        parser.error("this Python's torch sees no GPU. --cpu rehearses without one")
    with tempfile.TemporaryDirectory() as directory:
        checks = Checks(Path(directory), not options.cpu)
        for name in options.checks or names:
            try:
                for is_met, text in getattr(checks, name)():
                    has_passed &= is_met is not False
                    print(f"{ {True: 'PASS', False: 'FAIL', None: '-'}[is_met]:5} {name:7} {text}", flush=True)
            except AssertionError:
                has_passed = False
                print(f"FAIL  {name:7} {traceback.format_exc()}", flush=True)
    print(f"{time.monotonic() - started:.0f} s in all")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
