"""Reads any box (rectangular part) of a tensor in a `torch_dist` checkpoint, whatever parallel layout wrote it.

torch's own reader would run the code in `.metadata`, and reads no less than a rank's whole shard.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from staffel.convert.checkpoint.arrays import DTYPES, Array, StoredTensor, as_float32, is_shape, overlap, within
from staffel.convert.checkpoint.torch_files import TorchArchive
from staffel.convert.megatron_lm.megatron_config import open_metadata
from staffel.errors import StorageError
from staffel.models.architecture import Shape
from staffel.run.checkpoints.manifest import OPTIMIZER
from staffel.run.files.json_files import is_plain_name

_MODEL_KEYS = ("embedding.", "decoder.", "output_layer.", "mtp.")
_TRAINING_STATE_WORDS = ("optimizer.", "_extra_state", "rng_state", "rerun_state")
# A valid index has exactly one file location for each chunk.
_MAX_CHUNKS_PER_PLACE = 16
# megatron's name for the weights' fp32 copy. The other kinds of state are an optimizer's `state_names`.
MASTER = "param"


@dataclass
class Chunk:
    """The box of a tensor that one rank has saved."""

    corner: Shape
    shape: Shape
    saved: TorchArchive

    @cached_property
    def stored(self) -> StoredTensor:
        return self.saved.tensor()


class TorchDist:
    """Parses the index of a `torch_dist` checkpoint, and reads its tensors."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, str] = {}
        self._chunks: dict[str, list[Chunk]] = defaultdict(list)
        self._chunks_by_index: dict[tuple[str, int], dict[Shape, list[Chunk]]] = {}
        with open_metadata(directory) as metadata:
            self._index(metadata)

    def _index(self, metadata: Mapping[str, Any]) -> None:
        chunk_shapes, places, path_of = {}, metadata["storage_data"], cache(self.directory.joinpath)
        tensors = {
            key: entry.state
            for key, entry in metadata["state_dict_metadata"].items()
            if entry.name.endswith("TensorStorageMetadata")
        }
        # A pickle can give one long list of chunks to any number of tensors.
        if sum(len(tensor["chunks"]) for tensor in tensors.values()) > _MAX_CHUNKS_PER_PLACE * len(places):
            raise ValueError("it lists far more chunks than it has places for")
        for key, tensor in tensors.items():
            properties = tensor["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            self.shapes[key], self.dtypes[key] = _shape(tensor["size"], key), dtype.name.removeprefix("torch.")
            chunk_shapes[key] = {_shape(box.state["offsets"], key): box.state["sizes"] for box in tensor["chunks"]}
        for index, place in places.items():
            if isinstance(key := index.state["fqn"], str) and key in self.shapes:
                name, *extent = (place.state[field] for field in ("relative_path", "offset", "length"))
                if not is_plain_name(name):
                    raise ValueError(f"it names {name if isinstance(name, str) else '?'}, which is no file beside it")
                corner = _shape(index.state["offset"], key)
                saved = TorchArchive(path_of(name), *_shape(extent, key))
                self._chunks[key].append(Chunk(corner, _shape(chunk_shapes[key][corner], key), saved))

    def model_shapes(self) -> dict[str, Shape]:
        keys = [key for key in self.shapes if key.startswith(_MODEL_KEYS) and "_extra_state" not in key]
        return {key: self.shapes[key] for key in keys}

    def keep_only(self, keys: Iterable[str]) -> None:
        """Forget where all other tensors lie. Most of the index is the optimizer's, and an average opens many."""
        self._chunks = {key: self._chunks[key] for key in keys}

    def other_weights(self) -> list[str]:
        """Return the keys of the tensors that are neither a GPT model's weights nor the training's state."""
        others = self.shapes.keys() - self.model_shapes().keys()
        return sorted(key for key in others if not any(word in key for word in _TRAINING_STATE_WORDS))

    def parts(self, keys: Iterable[str]) -> list[TorchArchive]:
        """Return where the chunks of these tensors lie in the checkpoint's files."""
        return [chunk.saved for key in sorted(keys) for chunk in self._chunks[key]]

    def check_file_sizes(self, keys: Iterable[str]) -> None:
        """Raise StorageError unless the files are long enough to hold these tensors."""
        least_bytes: dict[Path, int] = defaultdict(int)
        for part in self.parts(keys):
            least_bytes[part.path] = max(least_bytes[part.path], part.offset_bytes + part.size_bytes)
        for path, least in least_bytes.items():
            if not path.exists() or path.stat().st_size < least:
                raise StorageError(f"{path} is missing or cut short.")

    def read(self, key: str, index: Shape, rows: range, columns: range | None = None) -> Array:
        """Return these rows at `index` on a tensor's leading axes. Without `columns`, the rows are whole."""
        try:
            across = [columns] if columns else map(range, self.shapes[key][1 + len(index) :])
            return self._assembled(key, index, [rows, *across])
        except (ValueError, IndexError):
            raise StorageError(f"{self.directory} is damaged: the parts of {key} do not fit together.") from None

    def _assembled(self, key: str, index: Shape, box: list[range]) -> Array:
        """Put a box together from the chunks that it overlaps."""
        leading = len(index)
        whole, filled = np.empty(list(map(len, box)), DTYPES[self.dtypes[key]]), 0
        for chunk in self._chunks_at(key, index):
            if chunk.corner[leading] >= box[0].stop:
                continue
            held = [range(start, start + size) for start, size in zip(chunk.corner, chunk.shape, strict=True)]
            common = [overlap(wanted, own) for wanted, own in zip(box, held[leading:], strict=True)]
            if all(common):
                whole[tuple(map(within, common, box))] = _read_part(chunk.stored, held[leading:], common)
                filled += math.prod(map(len, common))
        if filled != whole.size:
            raise StorageError(f"{self.directory} holds only a part of {key}.")
        return whole

    def _chunks_at(self, key: str, index: Shape) -> list[Chunk]:
        """Return the chunks of one layer or expert. No chunk spans two, and a tensor of experts has many thousands."""
        if (key, len(index)) not in self._chunks_by_index:
            by_index = defaultdict(list)
            for chunk in self._chunks[key]:
                by_index[chunk.corner[: len(index)]].append(chunk)
            self._chunks_by_index[key, len(index)] = by_index
        return self._chunks_by_index[key, len(index)].get(index, [])


def _shape(sizes: Any, key: str) -> Shape:
    if not is_shape(sizes):
        raise ValueError(f"{key} has an impossible shape or place")
    return tuple(sizes)


def _read_part(stored: StoredTensor, held: list[range], part: list[range]) -> Array:
    """Read `part` from a stored chunk that holds the indices `held`, with or without the leading axes."""
    while len(stored.shape) > len(held):
        stored = stored.at(0)
    if stored.shape != tuple(map(len, held)):
        raise ValueError("the index gives a chunk another shape than its file does")
    for axis, cut in enumerate(map(within, part, held)):
        stored = stored.narrowed(axis, cut)
    return stored.read(range(stored.shape[0]))


class OptimizerState(Protocol):
    def read_state(self, kind: str, key: str, index: Shape, rows: range, columns: range | None) -> Array:
        """Return a box of one kind of state, in fp32. `key` is the weight's, and a vector has no columns."""


@dataclass(frozen=True)
class ReshardableState:
    """Reads megatron's `fully_reshardable` form, in which each kind of state has the shape of its weight."""

    checkpoint: TorchDist

    def read_state(self, kind: str, key: str, index: Shape, rows: range, columns: range | None) -> Array:
        return as_float32(self.checkpoint.read(state_key(kind, key), index, rows, columns))


def state_key(kind: str, key: str) -> str:
    return f"{OPTIMIZER}.state.{kind}.{key}"


def is_master_copy(master: Array, weights: Array) -> bool:
    """Return whether `master` equals `weights`, apart from the weights' rounding to 16 bits."""
    return np.allclose(master.reshape(weights.shape), weights, rtol=2**-7, atol=1e-7)
