"""Estimates each pipeline stage's peak of allocated tensors, and what a GPU needs beyond it."""

from dataclasses import dataclass

from staffel.models.families.registry import architecture_of
from staffel.models.optimizers.registry import optimizers_of
from staffel.models.parameters import stage_optimizer_state_bytes, stage_parameters, stage_trained_parameters, tally
from staffel.models.pipeline_stages import stage_layers
from staffel.plan.estimate.activations import ActivationBytes, estimate_activations
from staffel.plan.estimate.shapes import frozen_bytes
from staffel.spec.schema.trainer import Spec

GIB = 2**30
# Assumed: CUDA's context with the libraries' workspaces, NCCL's buffers for each kind of parallelism, and the share
# of the tensors' size that the allocator holds in pieces too small to use.
_CONTEXT_GIB, _GROUP_GIB, _FRAGMENTATION = 0.7, 0.4, 0.05


@dataclass(frozen=True)
class StageMemory:
    """The bytes on one rank of a stage, at the moment of its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    overhead: int  # Gradients on their way, and buffers of sends and gathers.

    @property
    def gib(self) -> float:
        return (self.weights + self.gradients + self.optimizer + self.activations + self.logits + self.overhead) / GIB


def stage_memory(spec: Spec) -> list[StageMemory]:
    footprint = estimate_activations(spec)
    return [_peak(spec, footprint, stage, state) for stage, state in enumerate(_states(spec))]


def peak_gib(spec: Spec, footprint: ActivationBytes) -> float:
    """Return the fullest stage's peak. Of two inner stages with the same layers, the earlier holds more."""
    states, last = _states(spec), spec.parallel.pipeline - 1
    stages = {0, last, *(states.index(state, 1) for state in set(states[1:-1]))}
    return max(_peak(spec, footprint, stage, states[stage]).gib for stage in stages)


def may_fit(spec: Spec, footprint: ActivationBytes, stages: int, most_gib: float) -> bool:
    """Return whether any split and interleaving of so many stages can fit, which spares a search from trying each."""
    # For each of its layers, a stage holds at least the trained state and the activations of a plain pipeline.
    parallel = spec.parallel
    shards = spec.ranks // (parallel.tensor * stages)
    micro_batches = spec.train.global_batch * parallel.context // (shards * spec.train.micro_batch)
    architecture = architecture_of(spec)
    optimizer_bytes = tally(architecture, parallel.tensor, optimizers_of(spec)).layer
    # A weight and its gradient take at least 6 bytes.
    state = 0 if spec.lora.rank else 6 * tally(architecture, parallel.tensor).layer + optimizer_bytes / shards
    in_flight = (min(later + 1, micro_batches) for later in range(stages))
    return sum(most_gib * GIB / (state + count * footprint.layer) for count in in_flight) >= spec.model.layers


def needed_gib(spec: Spec, tensors_gib: float) -> float:
    """Return the GPU memory that these tensors need, with CUDA's context, NCCL's buffers and fragmentation."""
    parallel = spec.parallel
    groups = sum(size > 1 for size in (parallel.tensor, parallel.pipeline, parallel.context, spec.data_parallel))
    return tensors_gib * (1 + _FRAGMENTATION) + _CONTEXT_GIB + groups * _GROUP_GIB


def _states(spec: Spec) -> list[tuple[int, int, int]]:
    """Return the bytes of weights, gradients and optimizer on one rank of each stage."""
    # In fp32, the optimizer needs no copy of the weights.
    weight_bytes, master_bytes = (4, 0) if spec.train.precision == "fp32" else (2, 4)
    counts, shards = stage_trained_parameters(spec), spec.optimizer_shards
    frozen = _frozen_bytes_by_stage(spec, weight_bytes) if spec.lora.rank else [0] * len(counts)
    return [
        (weight_bytes * count + base_bytes, 4 * count, (master_bytes * count + state_bytes) // shards)
        for count, base_bytes, state_bytes in zip(counts, frozen, stage_optimizer_state_bytes(spec), strict=True)
    ]


def _frozen_bytes_by_stage(spec: Spec, weight_bytes: int) -> list[int]:
    """Return the size of LoRA's base on each stage. Embeddings, norms and biases are never quantised."""
    linears = [matrix.shape for matrix in architecture_of(spec).layer_matrices if matrix.is_linear]
    saved = sum(weight_bytes * rows * columns - frozen_bytes(spec, columns, rows) for rows, columns in linears)
    stages = zip(stage_parameters(spec), stage_layers(spec), strict=True)
    return [weight_bytes * count - layers * saved for count, layers in stages]


def _peak(spec: Spec, footprint: ActivationBytes, stage: int, state: tuple[int, int, int]) -> StageMemory:
    weights, gradients, optimizer = state
    activations, logits, overhead = max(_moments(spec, footprint, stage), key=sum)
    # While megatron fills a chunk's buffers, its weights are there twice.
    twice = weights if spec.parallel.virtual_pipeline == 1 and not spec.lora.rank else 0
    if twice > optimizer + activations + logits + overhead:
        return StageMemory(weights, gradients, 0, 0, 0, twice)
    if spec.train.precision == "fp8":
        # Transformer Engine keeps each layer's matrices in fp8 too, in both orientations.
        weights += 2 * stage_layers(spec)[stage] * tally(architecture_of(spec), spec.parallel.tensor).layer
    return StageMemory(weights, gradients, optimizer, activations, logits, overhead)


def _moments(spec: Spec, footprint: ActivationBytes, stage: int) -> list[tuple[int, int, int]]:
    """Return the bytes of activations, logits and overhead at each moment of a step that can be its peak."""
    parallel, flying = spec.parallel, _in_flight(spec, stage)
    chunk = stage_layers(spec)[stage] // parallel.virtual_pipeline * footprint.layer
    always, backward = _boundaries(spec, stage, flying)
    held, buffers = flying * chunk, footprint.gather_buffer + always * footprint.boundary
    # On a single stage, the output layer's gradient waits for that of the embedding which it is tied to.
    waiting = footprint.output_gradient if spec.model.tied and parallel.pipeline == 1 else 0
    moments = [(held, 0, buffers + backward * footprint.boundary + footprint.layer_backward + waiting)]
    if stage == parallel.pipeline - 1:
        moments.append((held + footprint.boundary, footprint.logits, buffers))
    return moments


def _in_flight(spec: Spec, stage: int) -> int:
    """Return the most forward passes through a chunk that await their backward pass, in megatron's schedules."""
    stages, chunks = spec.parallel.pipeline, spec.parallel.virtual_pipeline
    later = stages - 1 - stage
    warm_up = later if chunks == 1 else 2 * later + (chunks - 1) * stages
    return min(warm_up + 1, spec.micro_batches * chunks)


def _boundaries(spec: Spec, stage: int, flying: int) -> tuple[int, int]:
    """Count the tensors between layers that only the schedule holds: always, and in addition in a backward pass."""
    parallel = spec.parallel
    recomputed = parallel.recompute == "full"
    if parallel.virtual_pipeline == 1:
        return 1 + (stage > 0 and spec.micro_batches > flying), recomputed
    # Overlapped sends keep their outputs. Once forward and backward passes alternate, each chunk keeps a gradient.
    alternates = spec.micro_batches > parallel.pipeline
    always = 1 + flying * parallel.overlap + parallel.virtual_pipeline * alternates
    # The last stage receives gradients before their turn.
    early = 2 * (alternates + parallel.overlap) if stage == parallel.pipeline - 1 else 0
    return always, recomputed + early
