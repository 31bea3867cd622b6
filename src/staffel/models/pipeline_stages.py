"""Spreads a model's layers over the pipeline's stages."""

import functools
import heapq

from staffel.models.families.registry import architecture_of
from staffel.spec.schema.trainer import Spec


def stage_layers(spec: Spec) -> list[int]:
    """Return the number of layers on each pipeline stage, as `parallel.split` asks."""
    model, parallel = spec.model, spec.parallel
    if isinstance(parallel.split, list):
        return parallel.split
    if parallel.split == "even":
        return [model.layers // parallel.pipeline] * parallel.pipeline
    layer_work = architecture_of(spec).active_layer_parameters + model.seq * model.heads * model.head_dim
    output_in_layers = model.padded_vocab * model.hidden / layer_work
    return list(balance_layers(model.layers, parallel.pipeline, parallel.virtual_pipeline, 0, output_in_layers))


@functools.lru_cache(16)
def balance_layers(layers: int, stages: int, chunks: int, first_extra: float, last_extra: float) -> tuple[int, ...]:
    """Return the layers of each stage, in multiples of `chunks`, that make the slowest stage fastest.

    `first_extra` and `last_extra` are the other work of the first and the last stage, in units of one layer.
    """
    counts, loads = [chunks] * stages, [float(chunks)] * stages
    loads[0] += first_extra
    loads[-1] += last_extra
    # Among equally loaded stages, the latest gets the layers, since it holds the fewest activations.
    lightest = sorted((load, -stage) for stage, load in enumerate(loads))
    for _ in range(layers // chunks - stages):
        load, negated_stage = lightest[0]
        counts[-negated_stage] += chunks
        heapq.heapreplace(lightest, (load + chunks, negated_stage))
    return tuple(counts)
