"""The bytes that one micro-batch keeps on one rank for its backward pass, and what that pass needs on top."""

from dataclasses import dataclass

from staffel.plan.parameters import embedding_parameters
from staffel.plan.shapes import Shapes, shapes_of
from staffel.spec.schema import Spec


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    layer: int  # What a layer keeps.
    layer_backward: int  # More, while one layer is recomputed and differentiated.
    logits: int  # The most that the output layer and the loss hold.
    embedding_gradient: int
    boundary: int  # One tensor between two layers.
    gather_buffer: int


def footprint_of(spec: Spec) -> Footprint:
    shapes, recompute = shapes_of(spec), spec.parallel.recompute
    size = shapes.number_bytes
    boundary, attention = size * shapes.residual, _attention(spec, shapes)
    checkpointed = _attention_inputs(shapes) + size * shapes.queries
    whole = _around_attention(spec, shapes) + attention
    kept = {"none": whole, "selective": whole - attention + checkpointed, "full": boundary}[recompute]
    gradient = size * embedding_parameters(spec)
    return Footprint(
        layer=kept,
        layer_backward=max(0, whole - kept) + _layer_gradients(spec, shapes),
        logits=_logits(shapes, gradient),
        embedding_gradient=gradient,
        boundary=boundary,
        gather_buffer=size * shapes.hidden if spec.sequence_parallel else 0,
    )


def _logits(shapes: Shapes, weight_gradient_bytes: int) -> int:
    """The loss holds the logits and their fp32 copy. Later their gradient lies beside the output layer's."""
    size = shapes.number_bytes
    in_loss = (size if size == 4 else size + 4) * shapes.logits
    return max(in_loss, size * (shapes.logits + shapes.hidden) + weight_gradient_bytes)


def _around_attention(spec: Spec, shapes: Shapes) -> int:
    size, is_fp8 = shapes.number_bytes, spec.train.precision == "fp8"
    # What enters the two norms, and what enters the matrices behind them.
    kept = 2 * size * shapes.residual + (1 if is_fp8 else size) * (2 * shapes.residual + shapes.ffn)
    # Unfused, SwiGLU also keeps both of its factors.
    kept += size * shapes.ffn * (1 if spec.model.activation == "gelu" else 2 if shapes.has_engine else 4)
    kept += shapes.queries if is_fp8 else 0
    kept += 2 * shapes.residual if spec.model.dropout else 0
    kept += size * (shapes.queries + shapes.keys) if spec.megatron.get("qk_layernorm") else 0
    return kept + (4 * size * shapes.queries if spec.megatron.get("attention_output_gate") else 0)


def _attention(spec: Spec, shapes: Shapes) -> int:
    size, context = shapes.number_bytes, spec.parallel.context
    if shapes.scores:
        return size * 4 * shapes.queries + (2 * size + 1 if spec.model.dropout else size) * shapes.scores
    if shapes.has_engine:
        return _attention_inputs(shapes) + size * shapes.queries
    # Unfused RoPE keeps a cosine and a sine for the queries, and again for the keys.
    rope = 4 * spec.model.seq // context * spec.model.head_dim
    if context > 1:
        # The keys and values that each of a rank's two pieces sees are repeated for every head.
        return size * ((2 * context + 4) * shapes.queries + rope)
    if size == 4:
        return size * (4 * shapes.queries + rope)
    return _attention_inputs(shapes) + size * (shapes.queries + rope)


def _attention_inputs(shapes: Shapes) -> int:
    """torch's values are a view, which keeps the unrotated queries and keys alive. The engine copies them."""
    rotated = shapes.queries + shapes.keys
    return shapes.number_bytes * (shapes.keys + (1 if shapes.has_engine else 2) * rotated)


def _layer_gradients(spec: Spec, shapes: Shapes) -> int:
    weight = max(inputs * outputs for inputs, outputs in shapes.matrices)
    in_mlp = shapes.ffn + max(shapes.ffn if spec.model.activation == "swiglu" else 0, shapes.hidden + weight)
    return shapes.number_bytes * max(in_mlp, 2 * shapes.scores)
