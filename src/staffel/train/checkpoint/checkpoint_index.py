"""Makes the files through which torch and megatron-core find the tensors in the ranks' checkpoint files."""

import dataclasses
import functools
import io
import json
import math
import pickle
from collections.abc import Iterable
from typing import NamedTuple

import torch
from megatron.core.dist_checkpointing.core import CheckpointingConfig
from torch.distributed.checkpoint import filesystem, metadata

from staffel.convert.checkpoint.arrays import Shape
from staffel.convert.megatron_lm.megatron_config import FORMAT, METADATA
from staffel.train.patches import pytorch


class IndexEntry(NamedTuple):
    """Says where one box (a rectangular part) of a tensor is stored: its file, its offset and its size."""

    key: str
    dtype: torch.dtype
    whole_shape: Shape
    corner: Shape
    shape: Shape
    file: str
    offset_bytes: int
    size_bytes: int


def index_files(entries: Iterable[IndexEntry]) -> dict[str, bytes]:
    """Return the content of each index file by its name, given the entries of all ranks."""
    common = io.BytesIO()
    torch.save({"content_metadata": {"distrib_optim_sharding_type": "fully_reshardable"}}, common)
    return {
        METADATA: pickle.dumps(_metadata(entries)),
        FORMAT: json.dumps(dataclasses.asdict(CheckpointingConfig("torch_dist", 1))).encode(),
        "common.pt": common.getvalue(),
    }


def _metadata(entries: Iterable[IndexEntry]) -> metadata.Metadata:
    """Build torch's index. torch's planner gives the same result, but before 2.10 compares every pair of chunks."""
    # A pickle stores a shared object once. A weight, its fp32 copy and its two Adam moments have the same boxes.
    size = functools.cache(torch.Size)
    tensors: dict[str, metadata.TensorStorageMetadata] = {}
    places = {}
    for entry in entries:
        if entry.key not in tensors:
            properties = metadata.TensorProperties(entry.dtype)
            tensors[entry.key] = metadata.TensorStorageMetadata(properties, size(entry.whole_shape), [])
        chunks = tensors[entry.key].chunks
        place = pytorch.StorageInfo(entry.file, entry.offset_bytes, entry.size_bytes)
        places[metadata.MetadataIndex(entry.key, size(entry.corner), len(chunks))] = place
        chunks.append(metadata.ChunkStorageMetadata(size(entry.corner), size(entry.shape)))
    for key, tensor in tensors.items():
        written = sum(math.prod(chunk.sizes) for chunk in tensor.chunks)
        assert written == math.prod(tensor.size), f"The ranks wrote {written} numbers of {key}, of shape {tensor.size}"
    return metadata.Metadata(dict(tensors), storage_data=places, version=filesystem.CURRENT_DCP_VERSION)
