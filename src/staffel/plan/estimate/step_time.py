"""Estimates a step's time from its stages' costs, the pipeline's schedule and the exchange between replicas."""

import math
from dataclasses import dataclass

from staffel.models.parameters import (
    embedding_parameters,
    optimizer_state_bytes,
    stage_trained_parameters,
    trained_parameters,
)
from staffel.models.pipeline_stages import stage_layers
from staffel.plan.estimate.hardware import Machine
from staffel.plan.estimate.layer_time import MicroBatchSeconds, estimate_micro_batch
from staffel.plan.estimate.shapes import micro_batch_shapes
from staffel.spec.schema.trainer import Spec

# Zeroing the gradients, for each parameter; and their norm, clipping, the update and the copy back, for a rank's shard.
# The update also reads and writes the optimizer's state.
_ZEROING_BYTES, _UPDATE_BYTES = 4, 30


@dataclass(frozen=True)
class StepTime:
    """The seconds of one step on the busiest stage."""

    compute: float
    bubble: float
    communication: float  # What computing does not hide, and the wait for the slowest GPU.

    @property
    def seconds(self) -> float:
        return self.compute + self.bubble + self.communication


def step_time(spec: Spec, machine: Machine, costs: MicroBatchSeconds | None = None) -> StepTime:
    """Estimate a step's time. A search passes `costs`, so as not to work them out again for each pipeline."""
    costs = costs or estimate_micro_batch(spec, machine)
    computing = _by_stage(spec, costs.layer, costs.embedding, costs.loss)
    waiting = _by_stage(spec, costs.layer_waits, costs.end_waits, costs.end_waits)
    sends = _sends(spec, machine, costs)
    stages = [one + other + sends for one, other in zip(computing, waiting, strict=True)]
    busiest = stages.index(max(stages))
    # The first micro-batch must reach the busiest stage, and the last must come back from it.
    bubble = (sum(stages) - stages[busiest]) / spec.parallel.virtual_pipeline
    counts, shards = stage_trained_parameters(spec), spec.optimizer_shards
    update_bytes = _UPDATE_BYTES + 2 * optimizer_state_bytes(spec) / trained_parameters(spec)
    update = machine.memory_seconds(max(counts) * (_ZEROING_BYTES + update_bytes / shards))
    compute = spec.micro_batches * computing[busiest] + update
    waits = spec.micro_batches * (waiting[busiest] + sends)
    waits += machine.fitted.jitter * math.log2(shards) * (compute + bubble + waits)
    waits += _exchange(spec, machine, counts[0], stages[0]) + tied_exchange(spec, machine, shards)
    return StepTime(compute / spec.site.speed, bubble / spec.site.speed, waits / spec.site.speed)


def least_step_seconds(spec: Spec, costs: MicroBatchSeconds) -> float:
    """Return a time that no pipeline of this sharding beats: that of its layers, spread evenly and with no bubble."""
    groups = spec.ranks // (spec.parallel.tensor * spec.parallel.context)
    passes = spec.model.layers * spec.train.global_batch / (spec.train.micro_batch * groups)
    return passes * (costs.layer + costs.layer_waits) / spec.site.speed


def _by_stage(spec: Spec, layer: float, first: float, last: float) -> list[float]:
    seconds = [layers * layer for layers in stage_layers(spec)]
    seconds[0] += first
    seconds[-1] += last
    return seconds


def _sends(spec: Spec, machine: Machine, costs: MicroBatchSeconds) -> float:
    """Return the seconds, not hidden by computing, that a micro-batch's sends between stages take."""
    parallel = spec.parallel
    if parallel.pipeline == 1:
        return 0
    shapes, chunks = micro_batch_shapes(spec), parallel.virtual_pipeline
    seconds = 2 * chunks * machine.send_seconds(shapes.residual * shapes.number_bytes, spec.ranks)
    hidden = min(stage_layers(spec)) * costs.layer if chunks > 1 and parallel.overlap else 0
    return max(0, seconds - hidden)


def _exchange(spec: Spec, machine: Machine, count: int, stage_seconds: float) -> float:
    """Return the seconds that the first stage waits for its gradients and weights. It ends last and starts first.

    The other stages gather their weights from the step's start, so their messages hide in the pipeline's bubble.
    """
    parallel, shards = spec.parallel, spec.optimizer_shards
    parameter_bytes = 8 if spec.train.precision == "fp32" else 6
    buckets = math.ceil(count / parallel.virtual_pipeline / spec.bucket_parameters) if parallel.overlap else 1
    messages = 2 * (min(buckets, stage_layers(spec)[0] + 1) + parallel.virtual_pipeline - 1)
    seconds = machine.gather_seconds(parameter_bytes * count, shards, parallel.tensor, messages)
    if not parallel.overlap:
        return seconds
    # The embedding's gradient comes last and its weights are needed first, so nothing hides them. With
    # LoRA, that goes for the first bucket.
    bare = seconds / max(1, buckets) if spec.lora.rank else seconds * embedding_parameters(spec) / count
    cover = stage_seconds * (parallel.pipeline if parallel.virtual_pipeline > 1 else 1)
    return max(bare, seconds - cover)


def tied_exchange(spec: Spec, machine: Machine, slices: int) -> float:
    """Return the seconds in which the end stages sum a tied embedding's gradient, each rank one of `slices`."""
    if spec.parallel.pipeline == 1 or not spec.model.tied or spec.lora.rank:
        return 0
    return machine.send_seconds(4 * embedding_parameters(spec) / slices, spec.ranks)
