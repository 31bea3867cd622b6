"""Rounds a matrix as the trainer does where `lora.base` is quantised, without torch.

The operations and their order are those of bitsandbytes, so that each weight rounds to the same code.
"""

import numpy as np

from staffel.convert.checkpoint.arrays import Array
from staffel.spec.schema.lora import NF4_BLOCK, Base

# The 16 values of NormalFloat4, from appendix E of the QLoRA paper.
_NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_LARGEST_INT8, _TINY = np.float32(127), np.float32(1e-36)


def quantise_and_widen(rows: Array, base: Base) -> Array:
    """Return whole rows of a frozen matrix, in float32, after they were quantised and widened again."""
    # The operations and their order are those of bitsandbytes, so that each weight rounds to the same code.
    if base == "8bit":
        halves = rows.astype(np.float16).astype(np.float32)
        largest = np.abs(halves).max(1, keepdims=True)
        codes = np.rint(halves * (np.reciprocal(np.maximum(largest, _TINY)) * _LARGEST_INT8))
        return codes * (largest / _LARGEST_INT8)
    if base == "4bit":
        blocks = rows.reshape(-1, NF4_BLOCK)
        largest = np.abs(blocks).max(1, keepdims=True)
        codes = np.searchsorted((_NF4[:-1] + _NF4[1:]) / 2, blocks * np.reciprocal(np.maximum(largest, _TINY)))
        return (_NF4[codes] * largest).reshape(rows.shape)
    return rows
