"""Selects a rank's device: the CPU, or its GPU after checking that torch, the driver and the spec can use it."""

import ctypes
import os
from contextlib import suppress

import torch

from staffel.errors import HardwareError, InputError
from staffel.spec.schema.trainer import Spec
from staffel.system import cuda_driver
from staffel.train.patches import megatron_core

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for these options.


def claim_cpu() -> torch.device:
    device = torch.device("cpu")
    megatron_core.run_without_gpu(device)
    keep_freed_memory()
    return device


def keep_freed_memory() -> None:
    """Have glibc keep freed activations, which the kernel would otherwise zero anew for each pass."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def claim_gpu(spec: Spec) -> torch.device:
    """Make the GPU that `rank.sh` chose this process's current device, and return it."""
    index = int(os.environ["STAFFEL_GPU"])
    # Check the driver first: with an old one torch may count no GPUs, and the node would be blamed.
    _refuse_old_driver()
    if not torch.backends.cuda.is_built():
        raise InputError(
            f"The job asked for GPUs, but torch {torch.__version__} was built without CUDA. Use an image or a "
            "job.python with a CUDA build. To train on the CPU on purpose, set site.node.gpus=0."
        )
    if torch.cuda.device_count() <= index:
        raise HardwareError(
            f"This rank needs GPU {index}, and sees {torch.cuda.device_count()} "
            f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')}). Check the node with nvidia-smi."
        )
    torch.cuda.set_device(index)
    if spec.train.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise InputError(f"The {torch.cuda.get_device_name()} has no bf16. Use train.precision=fp16.")
    torch.use_deterministic_algorithms(spec.train.deterministic)
    return torch.device("cuda", index)


def _refuse_old_driver() -> None:
    """Refuse a driver whose CUDA major version is older than torch's. An older minor version works."""
    # torch's builds for ROCm and for CPUs have no CUDA version.
    supported = cuda_driver.supported_cuda() if torch.version.cuda else None
    if supported and supported[0] < int(str(torch.version.cuda).partition(".")[0]):
        raise InputError(
            f"The NVIDIA driver supports CUDA {supported[0]}.{supported[1]}, and torch {torch.__version__} was built "
            f"for CUDA {torch.version.cuda}. {cuda_driver.remedy(supported[0])}"
        )
