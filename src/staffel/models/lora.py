"""Describes LoRA's weights: the linear layers are frozen, and two thin matrices are trained for each target."""

import functools
from dataclasses import dataclass

from staffel.models.architecture import ZEROS, Architecture, HfTensor, Init, Shape, Weight
from staffel.models.families.registry import architecture_of
from staffel.spec.schema.trainer import Spec

# The prefixes of the parameters' names. A projects a layer's input down to the rank, and B up to its output.
A, B = "lora_a_", "lora_b_"


@dataclass(frozen=True)
class Adapter:
    """The adapter of one Hugging Face matrix. `adapted.rows` maps B's rows to those of megatron's fused matrix."""

    target: str
    adapted: HfTensor
    a: Weight
    b: Weight


def adapters_by_matrix(spec: Spec) -> dict[str, list[Adapter]]:
    """Return the adapters of each layer, by the name of the matrix that they add to. Without LoRA there are none."""
    return _adapt(architecture_of(spec), spec.lora.rank, tuple(spec.lora.targets))[0] if spec.lora.rank else {}


def trained_architecture(spec: Spec) -> Architecture:
    """Return the weights that train, which are those in a checkpoint: the adapters, or else the whole model."""
    architecture = architecture_of(spec)
    return _adapt(architecture, spec.lora.rank, tuple(spec.lora.targets))[1] if spec.lora.rank else architecture


def all_weights(spec: Spec) -> dict[str, Weight]:
    """Return the model's weights and any adapters, by name."""
    return architecture_of(spec).by_name | trained_architecture(spec).by_name


@functools.lru_cache(16)
def _adapt(base: Architecture, rank: int, targets: tuple[str, ...]) -> tuple[dict[str, list[Adapter]], Architecture]:
    adapters = {
        matrix.name: [_adapter(matrix, part, rank) for part in matrix.hf_tensors if part.lora_target in targets]
        for matrix in base.layer_matrices
    }
    factors = [factor for group in adapters.values() for adapter in group for factor in (adapter.a, adapter.b)]
    return adapters, Architecture(base.layers, tuple(factors))


def _adapter(matrix: Weight, part: HfTensor, rank: int) -> Adapter:
    """Return an adapter with PEFT's names and initialisation."""
    target, inputs = part.lora_target or "", matrix.shape[1]

    def factor(prefix: str, peft_name: str, shape: Shape, init: Init) -> Weight:
        hf_name = f"base_model.model.{part.name.removesuffix('weight')}{peft_name}.weight"
        name = matrix.name.removesuffix("weight") + prefix + target
        return Weight(name, matrix.place, shape, init, (HfTensor(hf_name, (range(shape[0]),)),), matrix.leading_axes)

    a = factor(A, "lora_A", (rank, inputs), Init("uniform", inputs**-0.5))
    return Adapter(target, part, a, factor(B, "lora_B", (part.row_count, rank), ZEROS))
