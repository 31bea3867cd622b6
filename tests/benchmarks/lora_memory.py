"""The plan's peak for LoRA on a small Llama, against how far a real step raises a process's resident memory."""

import ctypes
import gc
import re
import sys
from pathlib import Path

import torch
from support import memory_trace
from support.forking import in_own_process
from support.planning import load_plan_spec

from staffel.plan.estimate.memory import GIB, stage_memory

SMALL = "init_from.path=null train.global_batch=1 train.precision=fp32 model.seq=512 model.vocab=32000 "
SMALL += "model.layers=12 model.hidden=1024 model.heads=8 model.query_groups=2 model.ffn=3584"
_M_MMAP_THRESHOLD = -3


def _resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured_bytes(spec):
    """The libraries' own memory is left out: it is what stays once the tensors have been released."""
    libc = ctypes.CDLL(None)
    # Each tensor then gets pages of its own, and gives them back.
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 15)
    subject = memory_trace.trainer_alone(spec)
    Path("/proc/self/clear_refs").write_text("5")
    memory_trace.take_a_step(subject)
    peak = _resident_bytes("VmHWM")
    for each in gc.get_objects():
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.untyped_storage().resizable():
            each.untyped_storage().resize_(0)
    return peak - _resident_bytes("VmRSS")


if __name__ == "__main__":
    for base in sys.argv[2:] or ("4bit", "8bit", "16bit"):
        spec = load_plan_spec(f"{SMALL} lora.base={base}", "rtx-4090", "llama8b-4bit-lora")
        planned, measured = stage_memory(spec)[0].gib * GIB, in_own_process(measured_bytes, spec)
        print(
            f"{base}: planned {planned / 1e6:.0f} MB, measured {measured / 1e6:.0f} MB, {planned / measured - 1:+.1%}"
        )
