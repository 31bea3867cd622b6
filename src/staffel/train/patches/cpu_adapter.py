"""Lets unmodified megatron-core run without a GPU, by answering its CUDA calls with another device.

A job with GPUs never imports this module.
"""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.tensor_parallel import random as megatron_random

from staffel.train.patches import releases

_FACTORIES = ("zeros", "ones", "empty", "empty_like", "tensor")
_CUDA_TYPE_NAMES = {
    torch.float32: "torch.cuda.FloatTensor",
    torch.float16: "torch.cuda.HalfTensor",
    torch.bfloat16: "torch.cuda.BFloat16Tensor",
}


def install(device: torch.device) -> None:
    """Make `device` stand in for the current GPU, for the rest of this process."""
    patches: list[tuple[Any, str, Any]] = [
        (torch.cuda, "current_device", lambda: device),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor.to(device)),
        (torch.Tensor, "type", _cuda_type_names(torch.Tensor.type)),
        *((torch, name, _redirected(getattr(torch, name), device)) for name in _FACTORIES),
        # The CPU's generator plays the GPU's too.
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state()),
        (torch.cuda.random, "get_rng_state", lambda *_, **__: torch.get_rng_state()),
        (megatron_random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state)),
        *releases.cpu_patches(device),
    ]
    for name in ("dist_reduce_scatter_func", "dist_all_gather_func"):
        patches.append((param_and_grad_buffer, name, _unless_alone(getattr(param_and_grad_buffer, name))))
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
    # It would warn at each dropout that the CPU's generator moved.
    logging.getLogger(megatron_random.__name__).setLevel(logging.ERROR)


def _redirected(factory: Callable[..., torch.Tensor], device: torch.device) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = device
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """These work in place, so a single rank has nothing to do. NCCL sees that, and gloo copies it all twice."""
    return lambda *args, group, **kwargs: collective(*args, group=group, **kwargs) if group.size() > 1 else None


def _cuda_type_names(original: Callable[..., Any]) -> Callable[..., Any]:
    """megatron's optimizer tells precisions apart by these names. Every other caller hears the truth."""

    def type_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("megatron.core.optimizer") and not args and not kwargs:
            return _CUDA_TYPE_NAMES[tensor.dtype]
        return original(tensor, *args, **kwargs)

    return type_
