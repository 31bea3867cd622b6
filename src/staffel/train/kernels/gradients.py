"""Sums, measures and clips the gradients, with less traffic and fewer waits than megatron's own functions."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from torch import Tensor

from staffel.train.patches import releases

# megatron adds this to the norm before it divides by it.
_CLIP_EPSILON = 1e-6


def finalize(
    optimizers: list[Any], chunks: list[Any], num_tokens: Tensor | None, pg_collection: Any, **options: Any
) -> None:
    """megatron's `finalize_model_grads`, but the stages that share a tied embedding sum only their own slices.

    megatron sums the embedding's whole gradient, although only a rank's slice is valid after the reduce-scatter.
    It gives that parameter a bucket of its own, so the first and the last stage own the same slice.
    """
    without_embedding = copy.copy(pg_collection)
    # megatron skips its own sum in a group of one rank. None would mean the default group.
    without_embedding.embd = SimpleNamespace(size=lambda: 1)
    finalize_model_grads(chunks, num_tokens, pg_collection=without_embedding, **options)
    for optimizer in optimizers:
        for parameter in optimizer.model_param_group_index_map:
            if getattr(parameter, "shared_embedding", False):
                owned = optimizer._get_model_param_range_map(parameter)["param"]
                own_slice = parameter.main_grad.view(-1)[owned.start : owned.end]
                dist.all_reduce(own_slice, group=parallel_state.get_embedding_group())


def squared_norm(optimizers: list[Any], device: torch.device) -> Tensor:
    """This rank's part of the squared norm, left on the device.

    Without Transformer Engine or apex, megatron's makes the host wait for the GPU once a tensor.
    """
    gradients = [gradient for optimizer in optimizers for gradient in releases.gradients_for_norm(optimizer)]
    if not gradients:
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack(torch._foreach_norm(gradients)).double().square().sum()


def clip(optimizers: list[Any], norm: float, most: float) -> None:
    gradients = [parameter.grad for optimizer in optimizers for parameter in optimizer.get_parameters()]
    if gradients and (factor := most / (norm + _CLIP_EPSILON)) < 1:
        torch._foreach_mul_(gradients, factor)
