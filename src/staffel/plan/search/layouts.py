"""Lists the ways to divide a spec's model and batch among its ranks. The search drops those that `submit` refuses."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from staffel.models.pipeline_stages import balance_layers, stage_layers
from staffel.plan.estimate.layer_time import MicroBatchSeconds
from staffel.spec import batch_ramp
from staffel.spec.schema.trainer import Spec

_KEYS = {
    "job": ("nodes", "ranks_per_node", "partition"),
    "parallel": ("tensor", "pipeline", "virtual_pipeline", "split", "context", "sequence", "recompute"),
    "train": ("micro_batch",),
}
# With fewer tokens of a sample on a rank, context parallelism only costs time.
_LEAST_CONTEXT_TOKENS = 256


def shardings(spec: Spec) -> Iterator[tuple[Spec, list[int]]]:
    """Yield each choice of tensor, context and micro-batch size, with the numbers of stages that can go with it."""
    model, batch = spec.model, batch_ramp.batch_size_gcd(spec.train)
    widest = math.gcd(model.heads, model.query_groups, model.ffn, model.padded_vocab, spec.ranks)
    # The spec's own pipeline need not be valid.
    unstaged = dataclasses.replace(spec.parallel, pipeline=1, virtual_pipeline=1, split="even")
    for tensor in [1] if spec.lora.rank else _divisors(widest):
        for context in _divisors(spec.ranks // tensor):
            if context > 1 and (model.seq % (2 * context) or model.seq // context < _LEAST_CONTEXT_TOKENS):
                continue
            rest = spec.ranks // (tensor * context)
            sequence = model.seq % (context * tensor) == 0 if tensor > 1 else spec.parallel.sequence
            parallel = dataclasses.replace(unstaged, tensor=tensor, context=context, sequence=sequence)
            depths = [stages for stages in _divisors(rest) if stages <= model.layers]
            for micro_batch in _divisors(batch):
                if fitting := [stages for stages in depths if batch % (rest // stages * micro_batch) == 0]:
                    train = dataclasses.replace(spec.train, micro_batch=micro_batch)
                    yield dataclasses.replace(spec, parallel=parallel, train=train), fitting


def interleavings(spec: Spec, stages: int) -> list[int]:
    """Return the numbers of chunks that each of so many stages can have."""
    layers = spec.model.layers
    replicas = spec.ranks // (spec.parallel.tensor * spec.parallel.context * stages)
    micro_batches = batch_ramp.batch_size_gcd(spec.train) // (replicas * spec.train.micro_batch)
    can_interleave = stages > 1 and micro_batches % stages == 0
    return [chunks for chunks in (_divisors(layers) if can_interleave else [1]) if chunks * stages <= layers]


def pipelines(spec: Spec, stages: int, costs: MicroBatchSeconds) -> Iterator[Spec]:
    """Yield each interleaving of that many stages, with the even split and the one that evens out their time."""
    layers = spec.model.layers
    for chunks in interleavings(spec, stages):
        splits: list = ["even"] if layers % (stages * chunks) == 0 else []
        if len(set(balanced := balanced_split(layers, stages, chunks, costs))) > 1:
            splits.append(balanced)
        for split in splits:
            parallel = dataclasses.replace(spec.parallel, pipeline=stages, virtual_pipeline=chunks, split=split)
            yield dataclasses.replace(spec, parallel=parallel)


def balanced_split(layers: int, stages: int, chunks: int, costs: MicroBatchSeconds) -> list[int]:
    """Return the split that evens out the stages' times on this GPU. `parallel.split: balanced` counts FLOPs."""
    layer = costs.layer + costs.layer_waits
    extras = ((end + costs.end_waits) / layer for end in (costs.embedding, costs.loss))
    return list(balance_layers(layers, stages, chunks, *extras))


def layout_overrides(spec: Spec) -> list[str]:
    """Return the overrides that give this layout, whatever a spec had before."""
    return [f"{key}={value}" for key, value in _settings(spec).items() if not key.startswith("job.")]


def overrides_between(old: Spec, new: Spec) -> list[str]:
    """Return the overrides that turn one spec's size and layout into another's."""
    before = _settings(old)
    with_old_split = dataclasses.replace(new, parallel=dataclasses.replace(new.parallel, split=old.parallel.split))
    if stage_layers(with_old_split) == stage_layers(new):
        before["parallel.split"] = _typed(new.parallel.split)
    return [f"{key}={value}" for key, value in _settings(new).items() if value != before[key]]


def _settings(spec: Spec) -> dict[str, str]:
    return {f"{part}.{key}": _typed(getattr(getattr(spec, part), key)) for part, keys in _KEYS.items() for key in keys}


def _typed(value: object) -> str:
    """Spell a value for the command line. A list goes without brackets, which a shell would take for a pattern."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


@functools.lru_cache(4096)
def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
