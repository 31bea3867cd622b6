"""Holds LoRA's frozen matrices, plain or quantised. A quantised one is expanded only for one product at a time."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from staffel.errors import InputError
from staffel.spec.schema.lora import NF4_BLOCK_WEIGHTS, Base
from staffel.train.patches.imports import bitsandbytes_functional

_FILL_NUMBERS = 1 << 24


class FrozenMatrix:
    """Holds a frozen matrix. Not being a module, it gets no gradient, cast or checkpoint entry from megatron."""

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, device: Any) -> None:
        self.shape, self._dtype = (rows, columns), dtype
        # Each part has one row for each matrix row, so its bits do not depend on how rows are fused or filled.
        self.parts = [
            torch.empty((rows, width), dtype=kind, device=device) for width, kind in self._part_layouts(columns)
        ]

    def fill(self, read: Callable[[range], Tensor]) -> None:
        """Fill the matrix block by block from `read`, which returns rows in fp32."""
        (rows, columns), device = self.shape, self.parts[0].device
        for first in range(0, rows, count := max(1, _FILL_NUMBERS // columns)):
            block = read(range(rows)[first : first + count]).to(device)
            for part, values in zip(self.parts, self._encode(block), strict=True):
                part[first : first + count].copy_(values.view(len(block), -1))

    def times(self, inputs: Tensor) -> Tensor:
        """Multiply [tokens, columns] by the transposed matrix, which gives [tokens, rows]."""
        return _Product.apply(inputs, self)

    def dense(self) -> Tensor:
        return self.parts[0]

    def _part_layouts(self, columns: int) -> list[tuple[int, torch.dtype]]:
        """Return the width and the type of each tensor in `parts`."""
        return [(columns, self._dtype)]

    def _encode(self, block: Tensor) -> tuple[Tensor, ...]:
        return (block,)


class _Int8(FrozenMatrix):
    """A matrix in LLM.int8's form, with one scale a row. Its inputs are not quantised, so it has no outlier columns."""

    def dense(self) -> Tensor:
        codes, scales = self.parts
        return torch.mul(codes, scales, out=torch.empty_like(codes, dtype=self._dtype))

    def _part_layouts(self, columns: int) -> list[tuple[int, torch.dtype]]:
        return [(columns, torch.int8), (1, torch.float32)]

    def _encode(self, block: Tensor) -> tuple[Tensor, ...]:
        codes, largest, _ = bitsandbytes_functional().int8_vectorwise_quant(block.half())
        return codes, largest / 127


class _Nf4(FrozenMatrix):
    """A matrix in QLoRA's NF4 form. The scales stay in fp32, as transformers has them by default."""

    def dense(self) -> Tensor:
        codes, scales = self.parts
        state = bitsandbytes_functional().QuantState(
            scales.view(-1), torch.Size(self.shape), blocksize=NF4_BLOCK_WEIGHTS, quant_type="nf4", dtype=self._dtype
        )
        return bitsandbytes_functional().dequantize_4bit(codes.view(-1, 1), state)

    def _part_layouts(self, columns: int) -> list[tuple[int, torch.dtype]]:
        return [(columns // 2, torch.uint8), (columns // NF4_BLOCK_WEIGHTS, torch.float32)]

    def _encode(self, block: Tensor) -> tuple[Tensor, ...]:
        codes, state = bitsandbytes_functional().quantize_4bit(block, blocksize=NF4_BLOCK_WEIGHTS, quant_type="nf4")
        return codes, state.absmax


def matrix_class(base: Base) -> type[FrozenMatrix]:
    if base != "16bit" and not importlib.util.find_spec("bitsandbytes"):
        raise InputError(
            f"lora.base={base} needs bitsandbytes, and the ranks' Python does not have it. "
            "Install it there, or set lora.base=16bit."
        )
    return {"16bit": FrozenMatrix, "8bit": _Int8, "4bit": _Nf4}[base]


class _Product(torch.autograd.Function):
    """Multiplies by a frozen matrix, and keeps no tensor for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: FrozenMatrix) -> Tensor:
        ctx.matrix = matrix
        return inputs @ matrix.dense().t()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.matrix.dense(), None
