"""Reads chosen rows of tensors that lie in files, and converts between their types."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from staffel.errors import InputError, StorageError
from staffel.models.architecture import Shape

Array = NDArray[Any]
# numpy has no bfloat16, so its bits are held as 16-bit integers.
DTYPES: dict[str, np.dtype[Any]] = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2"), "bfloat16": np.dtype("<u2")}
# An import also reads fp8 codes, which mean nothing without their scales. This is safetensors' name for them.
FP8 = "F8_E4M3"
STORED_DTYPES = DTYPES | {FP8: np.dtype("u1")}
# The type of the weights, by `train.precision`.
WEIGHT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "bfloat16"}
_MOST_AXES = 32


class WeightReader(Protocol):
    """A reader of a model's weights, under megatron-core's names and in its order of rows."""

    def read(self, key: str, index: Shape, rows: range) -> Array:
        """Return rows of the vector or matrix at `index` on the weight's leading axes: its layer, and its expert."""


@dataclass(frozen=True)
class StoredTensor:
    """Says where a tensor lies in a file and how it is laid out there, and reads its rows."""

    path: Path
    offset_bytes: int
    dtype: str
    shape: Shape
    strides: Shape  # In elements.

    @property
    def span(self) -> int:
        """The number of stored elements from the tensor's first to its last, gaps included."""
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    def at(self, index: int) -> "StoredTensor":
        """Return one entry of the first axis."""
        offset_bytes = self.offset_bytes + index * self.strides[0] * STORED_DTYPES[self.dtype].itemsize
        return StoredTensor(self.path, offset_bytes, self.dtype, self.shape[1:], self.strides[1:])

    def narrowed(self, axis: int, part: slice) -> "StoredTensor":
        offset_bytes = self.offset_bytes + part.start * self.strides[axis] * STORED_DTYPES[self.dtype].itemsize
        shape = (*self.shape[:axis], part.stop - part.start, *self.shape[axis + 1 :])
        return replace(self, offset_bytes=offset_bytes, shape=shape)

    def read(self, rows: range) -> Array:
        """Read these rows. A memory map is avoided, since parallel file systems serve one a page at a time."""
        dtype, shape = STORED_DTYPES[self.dtype], (len(rows), *self.shape[1:])
        span = np.empty(replace(self, shape=shape).span, dtype)
        with self.path.open("rb") as file:
            file.seek(self.at(rows.start).offset_bytes)
            if file.readinto(span.data) != span.nbytes:
                raise StorageError(f"{self.path} is cut short. Copy or download it again.")
        return np.ndarray(shape, dtype, span.data, strides=[step * dtype.itemsize for step in self.strides])


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def within(part: range, whole: range) -> slice:
    """Return the slice that takes `part` out of an array which holds the indices `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start)


def is_shape(sizes: Any) -> bool:
    """Return whether `sizes`, as read from a file, is a short list of non-negative 64-bit integers, like a shape."""
    is_short = isinstance(sizes, list | tuple) and len(sizes) <= _MOST_AXES
    return is_short and all(type(size) is int and 0 <= size < 1 << 63 for size in sizes)


def as_float32(array: Array) -> Array:
    if array.dtype == DTYPES["bfloat16"]:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)


def as_dtype(array: Array, dtype: str) -> Array:
    """Convert an array, rounding to the nearest and ties to even, as torch does."""
    if array.dtype == DTYPES[dtype]:
        return array
    is_rounded_twice = array.dtype == np.float64 and dtype != "float32"
    wide = np.ascontiguousarray(_rounded_to_odd(array) if is_rounded_twice else as_float32(array))
    if dtype == "bfloat16":
        bits = wide.view(np.uint32)
        return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
    if dtype == "float16" and (largest := np.abs(wide).max()) > np.finfo(np.float16).max:
        raise InputError(f"A weight of {largest:g} does not fit float16. Use bfloat16 or float32.")
    return wide.astype(DTYPES[dtype], copy=False)


def _rounded_to_odd(array: Array) -> Array:
    """Cut float64 to float32, and set the last bit if inexact. Rounding that to 16 bits equals rounding only once."""
    single = array.astype(np.float32)
    is_inexact, bits = single != array, single.view(np.uint32)
    bits -= np.where(array < 0, single < array, single > array)
    bits |= is_inexact
    return single
