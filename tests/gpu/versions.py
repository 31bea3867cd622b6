"""Reports the packages and the GPU that the checks will run on, and fails if a GPU is wanted and missing."""

import importlib.metadata
import platform
import sys

from gpu.call import Call

_PACKAGES = ("torch", "megatron-core", "triton", "transformer-engine", "transformers")


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def main(call: Call) -> int:
    call.say(", ".join([f"Python {platform.python_version()}", *(f"{name} {version_of(name)}" for name in _PACKAGES)]))
    if not call.on_gpu:
        call.say("This is a rehearsal on the CPU. It shows that the checks run, and says nothing about a GPU.")
        return 0
    import torch

    if not torch.cuda.is_available():
        call.say("This Python's torch sees no GPU. --cpu rehearses without one.")
        return 1
    free_gib, total_gib = (size / 2**30 for size in torch.cuda.mem_get_info())
    call.say(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, {free_gib:.1f} of {total_gib:.1f} GiB free")
    return 0


if __name__ == "__main__":
    sys.exit(main(Call.inherited()))
