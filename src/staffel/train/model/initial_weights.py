"""Initial weights that depend on the seed and a weight's name, and never on the layout."""

import math
from collections.abc import Iterable

import torch
from megatron.core.dist_checkpointing import ShardedTensor

from staffel.convert.lora_adapters import A, is_adapter
from staffel.data.corpus.sample_order import seed_of
from staffel.spec.schema.trainer import Spec

# Each block of rows has a seed of its own, so no rank has to draw a whole embedding to keep a slice of it.
_BLOCK_ROWS = 256
_RESIDUAL_OUTPUTS = ("linear_proj.weight", "linear_fc2.weight")
_VOCABULARY_ROWS = ("word_embeddings.weight", "output_layer.weight")


def initialise(shards: Iterable[ShardedTensor], spec: Spec) -> None:
    for shard in shards:
        if is_adapter(shard.key):
            _fill_adapter(shard, spec)
        elif shard.data.dim() == 1:
            shard.data.fill_(0 if shard.key.endswith("bias") else 1)
        else:
            _fill_matrix(shard.data, shard.key, shard.global_offset, shard.global_shape[-1], spec)


def drawn_rows(key: str, layer: int, columns: int, spec: Spec, rows: range) -> torch.Tensor:
    _fill_matrix(block := torch.empty(len(rows), columns), key, (layer, rows.start, 0), columns, spec)
    return block


def _fill_adapter(shard: ShardedTensor, spec: Spec) -> None:
    """As PEFT does: A is uniform within 1 / sqrt(its inputs), and B is 0."""
    generator = torch.Generator().manual_seed(seed_of(spec.train.seed, shard.key, shard.global_offset[0]))
    bound = shard.data.size(1) ** -0.5 if A in shard.key else 0
    shard.data.copy_(torch.empty(shard.data.shape).uniform_(-bound, bound, generator=generator))


def _fill_matrix(part: torch.Tensor, key: str, corner: tuple[int, ...], width: int, spec: Spec) -> None:
    *layer, first_row, first_column = corner
    rows, columns = part.shape
    for start in range(first_row - first_row % _BLOCK_ROWS, first_row + rows, _BLOCK_ROWS):
        generator = torch.Generator().manual_seed(seed_of(spec.train.seed, key, *layer, start))
        block = torch.randn(_BLOCK_ROWS, width, generator=generator) * _spread(key, spec)
        if key.endswith(_VOCABULARY_ROWS):
            block[max(0, spec.model.vocab - start) :] = 0
        low, high = max(start, first_row), min(start + _BLOCK_ROWS, first_row + rows)
        wanted = block[low - start : high - start, first_column : first_column + columns]
        part[low - first_row : high - first_row].copy_(wanted)


def _spread(key: str, spec: Spec) -> float:
    if key.endswith(_RESIDUAL_OUTPUTS):
        return spec.model.init_std / math.sqrt(2 * spec.model.layers)
    if key.endswith("word_embeddings.weight"):
        return spec.megatron.get("embedding_init_method_std") or spec.model.init_std
    return spec.model.init_std
