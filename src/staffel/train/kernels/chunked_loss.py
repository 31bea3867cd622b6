"""The output layer and the cross-entropy, for a part of the tokens at a time.

A training pass makes all three matrix products in its backward pass, where the loss's scale is known. So the logits
are neither kept nor computed twice, and the losses that the forward pass returns hold zeros until then.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from staffel.plan.estimate.shapes import BLOCK_NUMBERS, loss_chunks
from staffel.train.kernels.accumulation import add_product, nothing_more
from staffel.train.kernels.compiling import fused

# Its exponential is 0 in every precision. Minus infinity would turn into NaN in a block of only padding.
MASKED_LOGIT = -1e4
# On a CPU, a block should stay in the cache.
_CPU_BLOCK_NUMBERS = 1 << 17


@dataclass(frozen=True)
class _Share:
    """A tensor rank's part of the vocabulary."""

    weight: Tensor  # [ids, hidden]
    real_ids: int  # The rest is padding.
    group: Any
    z_loss: float

    @property
    def parts(self) -> int:
        return 2 if self.z_loss else 1


def token_losses(
    layer: Any, vocab: int, z_loss: float, hidden: Tensor, weight: Tensor | None, labels: Tensor
) -> Tensor:
    """In place of the output layer's forward pass. [seq, batch, hidden] and [batch, seq] in.

    [parts, batch, seq] out: the cross-entropy, and any z-loss.
    """
    weight, group = layer.weight if weight is None else weight, layer.tp_group
    if layer.sequence_parallel:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group)
    else:
        hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=group)
    first_id = group.rank() * len(weight)
    share, targets = _Share(weight, max(0, vocab - first_id), group, z_loss), (labels.t() - first_id).flatten()
    if torch.is_grad_enabled():
        losses = _Deferred.apply(hidden.flatten(0, 1), weight, share, targets)
    else:
        losses = _chunk_by_chunk(hidden.flatten(0, 1), share, targets, None, None)
    return losses.view(share.parts, *labels.t().shape).transpose(1, 2)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _weight: Tensor, share: _Share, targets: Tensor) -> Tensor:
        losses = torch.zeros((share.parts, len(hidden)), dtype=torch.float32, device=hidden.device)
        ctx.save_for_backward(hidden)
        ctx.share, ctx.targets, ctx.losses = share, targets, losses.data
        return losses

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (hidden,) = ctx.saved_tensors
        gradient = torch.empty_like(hidden)
        ctx.losses.copy_(_chunk_by_chunk(hidden, ctx.share, ctx.targets, scales.contiguous(), gradient))
        return gradient, nothing_more(ctx.share.weight) if ctx.share.weight.requires_grad else None, None, None


def _chunk_by_chunk(
    hidden: Tensor, share: _Share, targets: Tensor, scales: Tensor | None, gradient: Tensor | None
) -> Tensor:
    """Returns the losses. With `scales`, it also fills `gradient` and adds to the weight's."""
    weight = share.weight.detach()
    size = -(-len(hidden) // loss_chunks(len(hidden) * len(weight) * weight.element_size()))
    room, losses = weight.new_empty((size, len(weight))), []
    for chunk in (slice(start, start + size) for start in range(0, len(hidden), size)):
        logits = torch.mm(hidden[chunk], weight.t(), out=room[: len(hidden[chunk])])
        logits[:, share.real_ids :] = MASKED_LOGIT
        places = targets[chunk].clamp(0, len(weight) - 1).unsqueeze(1)
        is_ours = places.squeeze(1) == targets[chunk]
        log_sums, own_logits = _over_the_vocabulary(logits, logits.gather(1, places).squeeze(1) * is_ours, share.group)
        entropy = log_sums - own_logits
        losses.append(torch.stack([entropy, share.z_loss * log_sums.square()]) if share.z_loss else entropy[None])
        if scales is not None and gradient is not None:
            of_softmax, at_targets = _slopes(entropy, log_sums, scales[:, chunk], share.z_loss)
            _to_scaled_softmax(logits, log_sums, of_softmax)
            at_targets = torch.where(is_ours, at_targets, logits.gather(1, places).squeeze(1))
            logits.scatter_(1, places, at_targets.unsqueeze(1).to(logits.dtype))
            torch.mm(logits, weight, out=gradient[chunk])
            if share.weight.requires_grad:
                add_product(hidden[chunk], logits, share.weight.main_grad)  # type: ignore[attr-defined]
    return torch.cat(losses, 1)


def _slopes(entropy: Tensor, log_sums: Tensor, scales: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """The logits' gradient is the softmax times the first. At the targets, it is the second."""
    # In fp32, since a likely token's probability and the 1 that it loses nearly cancel.
    at_targets = (-entropy).expm1() * scales[0]
    if not z_loss:
        return scales[0], at_targets
    of_log_sums = 2 * z_loss * log_sums * scales[1]
    return scales[0] + of_log_sums, at_targets + (-entropy).exp() * of_log_sums


def _over_the_vocabulary(logits: Tensor, own_logits: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """Each token's log of the sum of exponentials, and its target's logit, from all tensor ranks in one message."""
    log_sums = _log_sum_exp(logits)
    if group.size() == 1:
        return log_sums, own_logits.float()
    shared = log_sums.new_zeros((group.size() + 1, len(logits)))
    shared[group.rank()], shared[-1] = log_sums, own_logits
    dist.all_reduce(shared, group=group)
    return shared[:-1].logsumexp(0), shared[-1]


def _blocks(logits: Tensor, *of_each_row: Tensor) -> list[tuple[Tensor, ...]]:
    """Cut the rows into blocks, since eager code widens its input to fp32 in memory. A compiled kernel does not."""
    if torch.compiler.is_compiling():
        return [(logits, *of_each_row)]
    rows = max(1, (_CPU_BLOCK_NUMBERS if logits.is_cpu else BLOCK_NUMBERS) // logits.size(1))
    return list(zip(*(each.split(rows) for each in (logits, *of_each_row)), strict=True))


@fused
def _log_sum_exp(logits: Tensor) -> Tensor:
    log_sums = []
    for (block,) in _blocks(logits):
        highest = block.amax(1, keepdim=True).float()
        log_sums.append((block - highest).exp_().sum(1).log_() + highest.squeeze(1))
    return torch.cat(log_sums)


@fused
def _to_scaled_softmax(logits: Tensor, log_sums: Tensor, scales: Tensor) -> None:
    for block, own_log_sums, own_scales in _blocks(logits, log_sums, scales):
        block.copy_((block - own_log_sums.unsqueeze(1)).exp_().mul_(own_scales.unsqueeze(1)))
