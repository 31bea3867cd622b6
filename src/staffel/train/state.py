"""The trainer's state as a megatron-core distributed checkpoint holds it, in the fast and the portable form.

The optimizer's tensors go through megatron's sharding, and its few scalars into the manifest. megatron's own
`load_state_dict` is left out: it restores the old hyperparameters, and without FusedAdam it loses the step count.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories
from megatron.core.dist_checkpointing.serialization import get_default_load_sharded_strategy
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelLoadStrategyWrapper

from staffel.convert.adapters import is_adapter
from staffel.run.manifest import Form, Manifest
from staffel.train.trainer import Trainer
from staffel.train.world import World

SHARDING_TYPES = {"fast": "dp_reshardable", "portable": "fully_reshardable"}


def weights(trainer: Trainer) -> list[ShardedTensor]:
    return list(_flat(_model_state(trainer)).values())


@torch.no_grad()
def to_save(trainer: Trainer, form: Form) -> dict[str, ShardedTensor]:
    trainer.gather_weights()
    model = _trained_state(trainer)
    return _flat([model, _optimizer_state(trainer, model, form, loading=False)])


@torch.no_grad()
def load(trainer: Trainer, directory: Path, manifest: Manifest) -> None:
    """Each byte is read by one rank, which passes it on to its replicas."""
    model = _trained_state(trainer)
    optimizer = _optimizer_state(trainer, model, manifest.form, loading=True)
    wanted = _flat([model, optimizer])
    targets = {name: shard.data for name, shard in wanted.items()}
    strategy = FullyParallelLoadStrategyWrapper(get_default_load_sharded_strategy(directory), replica_group())
    loaded = dist_checkpointing.load(wanted, str(directory), strategy)
    for name, target in targets.items():
        if (tensor := loaded.pop(name)).data_ptr() != target.data_ptr():
            target.copy_(tensor)
    if manifest.form == "portable":
        whole_tensors = dict_list_map_outplace(lambda shard: shard.data, optimizer)
        trainer.optimizer.load_parameter_state_from_fully_reshardable(whole_tensors)
    _restore_scalars(trainer, manifest.optimizer)


def scalars(trainer: Trainer) -> dict[str, Any]:
    # FusedAdam does not count in a group of which this rank holds nothing.
    found: dict[str, Any] = {"updates": max(group["step"] for group in trainer.optimizer.param_groups)}
    if scaler := trainer.optimizer.grad_scaler:
        found["grad_scaler"] = {**scaler.state_dict(), "scale": scaler.scale.item()}
    return found


def buffer_digest(trainer: Trainer, world: World) -> str:
    """Changes if the parameters lie differently in megatron's buffers, where a fast checkpoint would scramble them."""
    names = {param: name for chunk in trainer.chunks for name, param in chunk.named_parameters()}
    places = [
        (names[param], bucket, start - buffer.bucket_indices[bucket][0], end - start)
        for buffer in trainer.optimizer.buffers
        for param, (start, end, bucket) in buffer.param_index_map.items()
    ]
    return _digest(sorted(set(world.gather(_digest(places)))))


def replica_group() -> Any:
    return parallel_state.get_data_parallel_group(with_context_parallel=True)


def _restore_scalars(trainer: Trainer, saved: dict[str, Any]) -> None:
    for group in trainer.optimizer.param_groups:
        group["step"] = saved["updates"]
    if trainer.optimizer.grad_scaler and (scaler := saved.get("grad_scaler")):
        trainer.optimizer.grad_scaler.load_state_dict({**scaler, "scale": torch.tensor([scaler["scale"]])})


def _model_state(trainer: Trainer) -> list[dict[str, Any]]:
    return [chunk.module.sharded_state_dict(metadata={"dp_cp_group": replica_group()}) for chunk in trainer.chunks]


def _trained_state(trainer: Trainer) -> list[dict[str, Any]]:
    if not trainer.spec.lora.rank:
        return _model_state(trainer)
    return [{name: shard for name, shard in chunk.items() if is_adapter(name)} for chunk in _model_state(trainer)]


def _optimizer_state(trainer: Trainer, model: list[dict[str, Any]], form: Form, *, loading: bool) -> Any:
    by_chunk = dict(enumerate(model))
    if form == "fast":
        state = trainer.optimizer.sharded_param_state_dp_reshardable(by_chunk, loading, {})
        return dict_list_map_outplace(_within_bucket, state)
    with _unpadded_offsets(trainer.optimizer.buffers):
        return trainer.optimizer.sharded_param_state_fully_reshardable(by_chunk, loading, {})


def _within_bucket(shard: Any) -> Any:
    """Where a bucket ends in a gap, megatron's filler for that gap runs past the bucket, and the save is refused."""
    if not isinstance(shard, ShardedTensor):
        return shard
    data = shard.data[: shard.global_shape[0] - shard.global_offset[0]]
    return dataclasses.replace(shard, data=data, local_shape=tuple(data.shape))


@contextmanager
def _unpadded_offsets(buffers: list[Any]) -> Iterator[None]:
    """megatron gathers the buckets without their padding, and then cuts out parameters by offsets that include it.

    Wherever a bucket is no multiple of lcm(data parallelism, 128), that would save each later parameter shifted.
    """
    originals = [buffer.param_index_map for buffer in buffers]
    for buffer in buffers:
        starts = [0, *itertools.accumulate(bucket.numel_unpadded for bucket in buffer.buckets)]
        padding = [padded - start for (padded, _), start in zip(buffer.bucket_indices, starts, strict=False)]
        buffer.param_index_map = {
            param: (start - padding[bucket], end - padding[bucket], bucket)
            for param, (start, end, bucket) in buffer.param_index_map.items()
        }
    try:
        yield
    finally:
        for buffer, original in zip(buffers, originals, strict=True):
            buffer.param_index_map = original


def _flat(state: Any) -> dict[str, ShardedTensor]:
    """Every tensor, as a view of the live one. A checkpoint goes by the shards' own keys, so names do not matter.

    This drops the layers' `_extra_state`, which is empty without delayed FP8 scaling and differs between kernel sets.
    """
    state = dict_list_map_outplace(lambda value: value, state)
    apply_factories(state)
    shards = [value for value in nested_values(state) if isinstance(value, ShardedTensor)]
    for shard in shards:
        shard.data = shard.data.detach()
    return {str(index): shard for index, shard in enumerate(shards)}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
