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
    shapes = shapes_of(spec)
    size, (kept, backward) = shapes.number_bytes, _layer(spec, shapes)
    gradient = size * embedding_parameters(spec)
    return Footprint(
        layer=kept,
        layer_backward=backward,
        logits=_logits(shapes, gradient),
        embedding_gradient=gradient,
        boundary=size * shapes.residual,
        gather_buffer=size * shapes.hidden if spec.sequence_parallel else 0,
    )


def _logits(shapes: Shapes, weight_gradient_bytes: int) -> int:
    """The loss holds the logits and their fp32 copy. Later their gradient lies beside the output layer's."""
    size = shapes.number_bytes
    in_loss = (size if size == 4 else size + 4) * shapes.logits
    return max(in_loss, size * (shapes.logits + shapes.hidden) + weight_gradient_bytes)


def _layer(spec: Spec, shapes: Shapes) -> tuple[int, int]:
    """What a layer keeps, and the most that its backward pass adds."""
    size, mlp, attention = shapes.number_bytes, _mlp(spec, shapes), _attention(spec, shapes)
    whole = _around_attention(spec, shapes) + attention + mlp
    checkpointed = _attention_inputs(shapes) + size * shapes.queries
    kept = {"none": whole, "selective": whole - attention + checkpointed, "full": size * shapes.residual}
    again = whole - kept[spec.parallel.recompute]
    weight = max(inputs * outputs for inputs, outputs in shapes.matrices)
    in_mlp = size * (shapes.ffn + max(shapes.ffn * (spec.model.activation == "swiglu"), shapes.hidden + weight))
    # By then the MLP has let go of its share.
    in_attention = again - mlp + 2 * size * shapes.scores
    return whole - again, max(in_mlp + again * (spec.parallel.recompute == "full"), in_attention)


def _mlp(spec: Spec, shapes: Shapes) -> int:
    # Unfused, SwiGLU also keeps both of its factors.
    activation = 1 if spec.model.activation == "gelu" else 2 if shapes.has_engine else 4
    return _half_layer(spec, shapes) + (activation * shapes.number_bytes + _operand_bytes(spec, shapes)) * shapes.ffn


def _around_attention(spec: Spec, shapes: Shapes) -> int:
    size = shapes.number_bytes
    kept = _half_layer(spec, shapes) + (shapes.queries if spec.train.precision == "fp8" else 0)
    kept += size * (shapes.queries + shapes.keys) if spec.megatron.get("qk_layernorm") else 0
    return kept + (4 * size * shapes.queries if spec.megatron.get("attention_output_gate") else 0)


def _half_layer(spec: Spec, shapes: Shapes) -> int:
    """What enters a norm, what enters the matrix behind it, and dropout's mask."""
    return (shapes.number_bytes + _operand_bytes(spec, shapes) + bool(spec.model.dropout)) * shapes.residual


def _operand_bytes(spec: Spec, shapes: Shapes) -> int:
    return 1 if spec.train.precision == "fp8" else shapes.number_bytes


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
