"""SwiGLU, RoPE and RMSNorm with their own backward passes, which keep less and pass over their tensors less often."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from staffel.train.kernels.compiling import fused

aten = torch.ops.aten


class SwiGlu(torch.autograd.Function):
    """[..., 2 * ffn] in, with the gate first, and [..., ffn] out. It keeps only its input."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _swiglu(both)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _swiglu_gradient(ctx.saved_tensors[0], gradient)


class Rope(torch.autograd.Function):
    """Turns each head's two halves. `cos` and `sin` are [seq, 1, 1, head_dim / 2]. It keeps nothing of its input."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.cos, ctx.sin = cos, sin
        return _turned(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _turned(gradient, ctx.cos, ctx.sin, -1), None, None


class RmsNorm(torch.autograd.Function):
    """For CPUs, and for GPUs before torch 2.9, where torch's own is a dozen operations that each keep a tensor."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed, scales = _normed(values, weight, eps)
        ctx.save_for_backward(values, weight, scales)
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        values, weight, scales = ctx.saved_tensors
        return *_norm_gradients(values, weight, scales, gradient), None


@fused
def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate).mul_(up)


@fused
def _swiglu_gradient(both: Tensor, gradient: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    if torch.compiler.is_compiling():
        return torch.cat([aten.silu_backward(gradient * up, gate), functional.silu(gate) * gradient], -1)
    of_gate, of_up = (result := torch.empty_like(both)).chunk(2, -1)
    aten.silu_backward.grad_input(torch.mul(gradient, up, out=of_gate), gate, grad_input=of_gate)
    aten.silu.out(gate, out=of_up).mul_(gradient)
    return result


@fused
def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    first, second = heads.chunk(2, -1)
    halves = (first * cos).addcmul_(second, sin, value=-direction), (second * cos).addcmul_(first, sin, value=direction)
    return torch.cat(halves, -1).to(heads.dtype)


@fused
def _normed(values: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = values.float()
    scales = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(wide.size(-1)).add_(eps).rsqrt_()
    return (wide * scales).mul_(weight).to(values.dtype), scales


@fused
def _norm_gradients(values: Tensor, weight: Tensor, scales: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    unit = values * scales
    along = unit * gradient
    of_weight = along.flatten(0, -2).sum(0)
    of_values = (gradient.float() * weight).addcmul_(unit, along.mul_(weight).mean(-1, keepdim=True), value=-1)
    return of_values.mul_(scales).to(values.dtype), of_weight.to(weight.dtype)
