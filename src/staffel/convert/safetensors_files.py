"""The safetensors format: a JSON header, and the tensors' bytes. Its library wants a whole file's tensors at once."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from staffel.convert.arrays import DTYPES, Array, Shape, Stored, dense_strides
from staffel.errors import StorageError

_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_LENGTH_BYTES = 8


def tensors_in(path: Path) -> dict[str, Stored]:
    dtypes, size = {code: dtype for dtype, code in _CODES.items()}, path.stat().st_size
    found = {}
    try:
        with path.open("rb") as file:
            start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(start - _LENGTH_BYTES) if start <= size else b"")
        for name in header.keys() - {"__metadata__"}:
            code, shape, (first, end) = (header[name][field] for field in ("dtype", "shape", "data_offsets"))
            if start + end > size:
                raise ValueError
            found[name] = Stored(path, start + first, dtypes.get(code, code), tuple(shape), dense_strides(shape))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StorageError(f"{path} is cut short or damaged. Copy or download it again.") from None
    return found


def size_bytes(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * DTYPES[dtype].itemsize


def write(path: Path, shapes: Mapping[str, Shape], dtype: str, blocks: Iterable[Array]) -> None:
    """`blocks` are the tensors' rows, in the order of `shapes`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + size_bytes(shape, dtype)
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        written = sum(file.write(np.ascontiguousarray(block).data) for block in blocks)
        assert written == end
        file.flush()
        os.fsync(file.fileno())
