"""Estimates the bytes that one micro-batch keeps on one rank for its backward pass, and what that pass adds."""

from dataclasses import dataclass

from staffel.models.parameters import embedding_parameters
from staffel.plan.estimate.shapes import (
    BLOCK_NUMBERS,
    MicroBatchShapes,
    adapter_counts,
    loss_chunks,
    micro_batch_shapes,
)
from staffel.spec.schema.trainer import Spec


@dataclass(frozen=True)
class ActivationBytes:
    """The activation memory of one micro-batch on one rank, in bytes."""

    layer: int  # What a layer keeps.
    layer_backward: int  # More, while one layer is recomputed and differentiated.
    logits: int  # The most that the output layer and the loss hold.
    output_gradient: int  # What stands in for the output layer's, unless the loss is chunked.
    boundary: int  # One tensor between two layers.
    gather_buffer: int


def estimate_activations(spec: Spec) -> ActivationBytes:
    shapes = micro_batch_shapes(spec)
    size, (kept, backward) = shapes.number_bytes, _layer(spec, shapes)
    gradient = 0 if spec.train.chunked_loss or spec.lora.rank else size * embedding_parameters(spec)
    return ActivationBytes(
        layer=kept,
        layer_backward=backward,
        logits=_chunked_logits(shapes) if spec.train.chunked_loss else _logits(spec, shapes, gradient),
        output_gradient=gradient,
        boundary=size * shapes.residual,
        gather_buffer=size * shapes.hidden if spec.sequence_parallel else 0,
    )


def _chunked_logits(shapes: MicroBatchShapes) -> int:
    """Return the chunked loss's bytes: one chunk, a block of it in fp32, and the input with its gradient."""
    size = shapes.number_bytes
    chunk = shapes.logits // loss_chunks(size * shapes.logits)
    return size * (chunk + 2 * shapes.hidden) + 4 * min(chunk, BLOCK_NUMBERS)


def _logits(spec: Spec, shapes: MicroBatchShapes, weight_gradient_bytes: int) -> int:
    """Return the peak bytes of the loss without chunks."""
    size = shapes.number_bytes
    # The loss holds the logits and their fp32 copy. Later their gradient lies beside the output layer's.
    in_loss = (size if size == 4 else size + 4) * shapes.logits
    # The z-loss gives the logits a second gradient, and autograd adds the two.
    in_loss = max(in_loss, 3 * size * shapes.logits if spec.train.z_loss else 0)
    return max(in_loss, size * (shapes.logits + shapes.hidden) + weight_gradient_bytes)


def _layer(spec: Spec, shapes: MicroBatchShapes) -> tuple[int, int]:
    """Return the bytes that a layer keeps, and the most that its backward pass adds."""
    *others, up, down = _for_adapters(spec, shapes)
    size, mlp, attention = shapes.number_bytes, _mlp(spec, shapes) + up + down, _attention(spec, shapes)
    whole = _around_attention(spec, shapes) + sum(others) + attention + mlp
    # Attention's output is kept by the matrix behind it, unless that is frozen.
    keeps_output = not spec.lora.rank or ("o" in spec.lora.targets and not spec.lora.dropout)
    checkpointed = _attention_inputs(shapes) + size * shapes.queries * keeps_output
    kept = {"none": whole, "selective": whole - attention + checkpointed, "full": size * shapes.residual}
    again = whole - kept[spec.parallel.recompute]
    weight = max(inputs * outputs for inputs, outputs in shapes.matrices)
    in_mlp = size * (shapes.ffn + max(shapes.ffn * (spec.model.activation == "swiglu"), shapes.hidden + weight))
    if spec.lora.rank:
        in_mlp = _adapted_mlp_backward(spec, shapes, down)
    # By then the MLP has let go of its share.
    in_attention = again - mlp + 2 * size * shapes.scores
    return whole - again, max(in_mlp + again * (spec.parallel.recompute == "full"), in_attention)


def _for_adapters(spec: Spec, shapes: MicroBatchShapes) -> list[int]:
    """Return the bytes that each matrix keeps under LoRA, less those that it would keep if it trained."""
    if not spec.lora.rank:
        return [0] * len(shapes.matrices)
    size, rank, found = shapes.number_bytes, spec.lora.rank, []
    for index, ((inputs, outputs), adapters) in enumerate(zip(shapes.matrices, adapter_counts(spec), strict=True)):
        # A matrix that trains keeps its input, which a frozen one lets go. Attention keeps its output in any case.
        own = 0 if index == 1 else size * shapes.tokens * inputs
        # With dropout, each adapter has its own copy, and a mask.
        held = adapters * (size + 1) * shapes.tokens * inputs if spec.lora.dropout else own * bool(adapters)
        found.append(held - own + adapters * size * rank * (shapes.tokens + inputs + outputs))
    return found


def _adapted_mlp_backward(spec: Spec, shapes: MicroBatchShapes, down_bytes: int) -> int:
    """Return the most that a LoRA MLP's backward pass adds: in its second matrix, its activation or its first."""
    size, (*_, (hidden, first), (ffn, _)) = shapes.number_bytes, shapes.matrices
    widened = size * hidden * spec.lora.is_quantised
    wide, narrow = size * shapes.tokens * first, size * shapes.ffn
    # The second matrix's input goes with its adapter's backward pass, and the activation's with its own.
    freed = narrow + down_bytes
    in_second = max(2 * narrow * bool(spec.lora.dropout), narrow, 2 * narrow + widened * ffn - freed)
    return max(in_second, narrow + wide - freed, widened * first + 2 * size * shapes.hidden - freed)


def _mlp(spec: Spec, shapes: MicroBatchShapes) -> int:
    # Unfused, SwiGLU also keeps both of its factors.
    is_fused = shapes.has_engine or not spec.megatron.get("add_bias_linear")
    activation = 1 if spec.model.activation == "gelu" else 2 if is_fused else 4
    return _half_layer(spec, shapes) + (activation * shapes.number_bytes + _operand_bytes(spec, shapes)) * shapes.ffn


def _around_attention(spec: Spec, shapes: MicroBatchShapes) -> int:
    size = shapes.number_bytes
    kept = _half_layer(spec, shapes) + (shapes.queries if spec.train.precision == "fp8" else 0)
    kept += size * (shapes.queries + shapes.keys) if spec.model.qk_norm else 0
    return kept + (4 * size * shapes.queries if spec.megatron.get("attention_output_gate") else 0)


def _half_layer(spec: Spec, shapes: MicroBatchShapes) -> int:
    """Return the bytes of a norm's input, of the input of the matrix behind it, and of dropout's mask."""
    return (shapes.number_bytes + _operand_bytes(spec, shapes) + bool(spec.model.dropout)) * shapes.residual


def _operand_bytes(spec: Spec, shapes: MicroBatchShapes) -> int:
    return 1 if spec.train.precision == "fp8" else shapes.number_bytes


def _attention(spec: Spec, shapes: MicroBatchShapes) -> int:
    size, context = shapes.number_bytes, spec.parallel.context
    if shapes.scores:
        return size * 4 * shapes.queries + (2 * size + 1 if spec.model.dropout else size) * shapes.scores
    if not shapes.has_engine and context > 1:
        # The keys and values that each of a rank's two pieces sees are repeated for every head.
        return size * (2 * context + 4) * shapes.queries
    if not shapes.has_engine and size == 4:
        return size * 4 * shapes.queries
    return _attention_inputs(shapes) + size * shapes.queries


def _attention_inputs(shapes: MicroBatchShapes) -> int:
    return shapes.number_bytes * (shapes.queries + 2 * shapes.keys)
