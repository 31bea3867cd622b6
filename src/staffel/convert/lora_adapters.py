"""LoRA's adapters: their names in a checkpoint and in PEFT, and the weights that they make with their base."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from staffel.convert.checkpoint.arrays import Array, Weights, as_dtype, as_float32
from staffel.convert.checkpoint.torch_dist import TorchDist
from staffel.convert.hugging_face import weight_names
from staffel.convert.quantised import as_held
from staffel.errors import InputError
from staffel.spec.schema.trainer import Spec

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# How the parameters' names begin. A takes a layer's input down to the rank, and B takes that up to its output.
A, B = "lora_a_", "lora_b_"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Adapter:
    """B's rows are in Hugging Face's order, so `matrix.rows` says where their outputs go."""

    target: str
    matrix: weight_names.Piece

    def key(self, factor: str) -> str:
        return self.matrix.key.removesuffix("weight") + factor + self.target

    def pieces(self, rank: int) -> tuple[weight_names.Piece, weight_names.Piece]:
        """A and B, under PEFT's names."""
        matrix, name = self.matrix, f"base_model.model.{self.matrix.name.removesuffix('.weight')}"
        return (
            weight_names.Piece(f"{name}.lora_A.weight", self.key(A), matrix.layer, np.arange(rank), matrix.columns),
            weight_names.Piece(
                f"{name}.lora_B.weight", self.key(B), matrix.layer, np.arange(len(matrix.rows)), (rank,)
            ),
        )


def is_adapter(key: str) -> bool:
    return key.rpartition(".")[2].startswith((A, B))


def adapters_of(spec: Spec) -> dict[tuple[str, int | None], list[Adapter]]:
    """By the key and the layer of the fused matrix that they add to."""
    found = defaultdict(list)
    for piece in weight_names.pieces(spec):
        for target in spec.lora.targets:
            if piece.name.endswith(f".{target}_proj.weight"):
                found[piece.key, piece.layer].append(Adapter(target, piece))
    return dict(found)


def pieces(spec: Spec) -> list[weight_names.Piece]:
    return [it for some in adapters_of(spec).values() for each in some for it in each.pieces(spec.lora.rank or 0)]


def open_adapters(directory: Path, spec: Spec) -> TorchDist:
    checkpoint = TorchDist(directory)
    wanted = {piece.key: (spec.model.layers, *piece.shape) for piece in pieces(spec)}
    if fault := weight_names.mismatch(wanted, checkpoint.model_shapes()):
        raise InputError(f"{directory} does not hold the spec's adapters: {fault}.")
    return checkpoint


def peft_config(spec: Spec, base_name: str | None) -> dict[str, Any]:
    lora = spec.lora
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": int(alpha) if (alpha := float(lora.alpha or lora.scale * (lora.rank or 0))) % 1 == 0 else alpha,
        "lora_dropout": lora.dropout,
        "target_modules": sorted({f"{each.target}_proj" for some in adapters_of(spec).values() for each in some}),
        "bias": "none",
        "inference_mode": True,
    }


class Merged:
    """The base as the trainer held it, with the rounding of `lora.base` and `train.precision`, plus scale x B x A."""

    def __init__(self, base: Weights, trained: Weights, spec: Spec) -> None:
        self._base, self._trained, self._lora, self._adapters = base, trained, spec.lora, adapters_of(spec)
        self._dtype = _DTYPES[spec.train.precision]

    def read(self, key: str, layer: int | None, rows: range) -> Array:
        block = as_float32(self._base.read(key, layer, rows))
        # Each matrix of a layer is quantised, with an adapter or without.
        if layer is not None and block.ndim == 2:
            block = as_held(block, self._lora.base)
        block = as_float32(as_dtype(block, self._dtype))
        for adapter in self._adapters.get((key, layer), ()):
            places = adapter.matrix.rows
            if (is_wanted := (places >= rows.start) & (places < rows.stop)).any():
                a, b = (
                    as_float32(self._trained.read(piece.key, layer, range(len(piece.rows))))
                    for piece in adapter.pieces(self._lora.rank or 0)
                )
                block[places[is_wanted] - rows.start] += self._lora.scale * b[is_wanted] @ a
        return block
