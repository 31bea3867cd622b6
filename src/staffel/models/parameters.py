"""Counts a model's parameters, and the arithmetic of a step."""

from collections.abc import Mapping
from typing import Any

from staffel.spec.schema.trainer import Model, Spec


def parameters(model: Model, megatron: Mapping[str, Any] | None = None) -> int:
    """The whole model with its padded vocabulary, as Megatron-LM counts it. A spec's `megatron` may add some."""
    embeddings = (1 if model.tied else 2) * model.padded_vocab
    return model.layers * layer_parameters(model, megatron or {}, 1) + (embeddings + 1) * model.hidden


def stage_parameters(spec: Spec) -> list[int]:
    """What one rank of each stage holds. The last of several stages has its own copy of a tied embedding."""
    layer = layer_parameters(spec.model, spec.megatron, spec.parallel.tensor)
    counts = [layers * layer for layers in spec.stage_layers]
    counts[0] += embedding_parameters(spec)
    counts[-1] += spec.model.hidden + (0 if spec.model.tied and len(counts) == 1 else embedding_parameters(spec))
    return counts


def trained_parameters(spec: Spec) -> int:
    return spec.model.layers * adapter_parameters(spec) if spec.lora.rank else parameters(spec.model, spec.megatron)


def stage_trained_parameters(spec: Spec) -> list[int]:
    if not spec.lora.rank:
        return stage_parameters(spec)
    return [layers * adapter_parameters(spec) for layers in spec.stage_layers]


def adapter_parameters(spec: Spec) -> int:
    """Of one layer."""
    return (spec.lora.rank or 0) * sum(inputs + outputs for some in adapted_widths(spec) for inputs, outputs in some)


def adapted_widths(spec: Spec) -> list[list[tuple[int, int]]]:
    """For each of `layer_matrices`, the widths into and out of its parts that have an adapter."""
    model, targets = spec.model, spec.lora.targets if spec.lora.rank else []
    hidden, queries, keys = model.hidden, model.heads * model.head_dim, model.query_groups * model.head_dim
    fused = [
        {"q": (hidden, queries), "k": (hidden, keys), "v": (hidden, keys)},
        {"o": (queries, hidden)},
        dict.fromkeys(("gate", "up") if model.activation == "swiglu" else ("up",), (hidden, model.ffn)),
        {"down": (model.ffn, hidden)},
    ]
    return [[widths for target, widths in parts.items() if target in targets] for parts in fused]


def flops_a_weight(spec: Spec) -> int:
    """For a token, forward and backward. A frozen weight needs no gradient."""
    return 4 if spec.lora.rank else 6


def embedding_parameters(spec: Spec) -> int:
    """One rank's share of the embedding, or of the output layer."""
    return spec.model.padded_vocab * spec.model.hidden // spec.parallel.tensor


def layer_parameters(model: Model, megatron: Mapping[str, Any], tensor: int) -> int:
    qkv, _, up, _ = matrices = layer_matrices(model, megatron, tensor)
    count = sum(inputs * outputs for inputs, outputs in matrices) + 2 * model.hidden
    count += qkv[1] if megatron.get("add_bias_linear") or model.qkv_bias else 0
    count += up[1] + 2 * model.hidden if megatron.get("add_bias_linear") else 0
    return count + (2 * model.head_dim if model.qk_norm else 0)


def layer_matrices(model: Model, megatron: Mapping[str, Any], tensor: int) -> list[tuple[int, int]]:
    """The widths into and out of one rank's QKV, attention output, and two MLP matrices."""
    queries, keys = model.heads * model.head_dim // tensor, model.query_groups * model.head_dim // tensor
    qkv = (2 if megatron.get("attention_output_gate") else 1) * queries + 2 * keys
    ffn = model.ffn // tensor
    up = (2 if model.activation == "swiglu" else 1) * ffn
    return [(model.hidden, qkv), (queries, model.hidden), (model.hidden, up), (ffn, model.hidden)]


def step_flops(spec: Spec) -> float:
    """What MFU counts: the matrix products and causal attention, forward and backward, with nothing recomputed."""
    model = spec.model
    layer = sum(inputs * outputs for inputs, outputs in layer_matrices(model, spec.megatron, 1))
    weights = flops_a_weight(spec) * (model.layers * layer + model.padded_vocab * model.hidden)
    rest = 6 * model.layers * (model.seq * model.heads * model.head_dim + adapter_parameters(spec))
    return spec.tokens_per_step * (weights + rest)
