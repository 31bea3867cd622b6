"""Works out a micro-batch's tensor sizes on one rank, from which the memory and time estimates follow."""

import functools
from dataclasses import dataclass

from staffel.models.architecture import Architecture
from staffel.models.families.registry import architecture_of
from staffel.models.lora import adapters_by_matrix
from staffel.spec.schema.lora import NF4_BLOCK_WEIGHTS
from staffel.spec.schema.trainer import Spec

# Each chunk of the chunked loss reads and writes the output layer's whole gradient, so chunks must not be small.
_CHUNK_BYTES = 1 << 30
# Without torch.compile, a chunk's logits are converted to fp32 this many at a time.
BLOCK_NUMBERS = 1 << 24


@dataclass(frozen=True)
class MicroBatchShapes:
    """The numbers of elements in a micro-batch's tensors on one rank, except where a name says otherwise."""

    number_bytes: int
    tokens: int
    matrices: list[tuple[int, int]]  # The widths into and out of each of a layer's matrices.
    adapters: list[int]  # How many LoRA adapters each of those matrices has.
    hidden: int  # What enters a matrix, or a collective between tensor ranks.
    residual: int  # What passes from layer to layer. Sequence parallelism splits it.
    queries: int
    keys: int
    ffn: int
    scores: int  # Attention's scores. 0 with fused attention, which never stores them.
    logits: int
    has_engine: bool


def loss_chunks(logit_bytes: int) -> int:
    return max(2, -(-logit_bytes // _CHUNK_BYTES))


def frozen_bytes(spec: Spec, inputs: int, outputs: int) -> int:
    """Return the size of a matrix that LoRA has frozen. Each scale of a quantised one takes four bytes."""
    plain = (4 if spec.train.precision == "fp32" else 2) * inputs
    return (
        outputs
        * {"16bit": plain, "8bit": inputs + 4, "4bit": inputs // 2 + 4 * inputs // NF4_BLOCK_WEIGHTS}[spec.lora.base]
    )


@functools.lru_cache(64)
def _matrix_widths(architecture: Architecture, tensor_ranks: int) -> list[tuple[int, int]]:
    shapes = (matrix.shard_shape(tensor_ranks) for matrix in architecture.layer_matrices)
    return [(inputs, outputs) for outputs, inputs in shapes]


def micro_batch_shapes(spec: Spec) -> MicroBatchShapes:
    model, tensor = spec.model, spec.parallel.tensor
    tokens = spec.train.micro_batch * model.seq // spec.parallel.context
    # Whether the ranks will find Transformer Engine cannot be known here. NVIDIA's images have it.
    has_engine = spec.prefers_transformer_engine
    is_unfused = has_engine and spec.megatron.get("attention_backend") == "unfused"
    return MicroBatchShapes(
        number_bytes=4 if spec.train.precision == "fp32" else 2,
        tokens=tokens,
        matrices=_matrix_widths(architecture_of(spec), tensor),
        adapters=list(map(len, adapters_by_matrix(spec).values())),
        hidden=tokens * model.hidden,
        residual=tokens * model.hidden // (tensor if spec.sequence_parallel else 1),
        queries=tokens * model.heads * model.head_dim // tensor,
        keys=tokens * model.query_groups * model.head_dim // tensor,
        ffn=tokens * model.ffn // tensor,
        scores=tokens * model.seq * model.heads // tensor if is_unfused else 0,
        logits=tokens * model.padded_vocab // tensor,
        has_engine=has_engine,
    )
