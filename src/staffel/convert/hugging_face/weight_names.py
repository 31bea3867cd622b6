"""Which rows of which of megatron-core's tensors make each of Hugging Face's. Export and import share this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from staffel.convert.checkpoint.arrays import Array, Shape
from staffel.spec.findings import either
from staffel.spec.schema.trainer import Spec

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
VOCABULARY_KEYS = (EMBEDDING, OUTPUT)
_LAYERS = "decoder.layers."


@dataclass(frozen=True)
class Piece:
    """Row `i` of Hugging Face's tensor `name` is row `rows[i]` of megatron's `key`."""

    name: str
    key: str
    layer: int | None
    rows: Array
    columns: Shape = ()

    @property
    def shape(self) -> Shape:
        return (len(self.rows), *self.columns)


def has_all_biases(spec: Spec) -> bool:
    return bool(spec.megatron.get("add_bias_linear"))


def has_qkv_bias(spec: Spec) -> bool:
    return has_all_biases(spec) or spec.model.qkv_bias


def pieces(spec: Spec) -> list[Piece]:
    """Without the vocabulary's padding."""
    model = spec.model
    vocabulary, layer = np.arange(model.vocab), list(_layer(spec))
    return [
        Piece("model.embed_tokens.weight", EMBEDDING, None, vocabulary, (model.hidden,)),
        *(
            Piece(f"model.layers.{index}.{name}", _LAYERS + key, index, rows, columns)
            for index in range(model.layers)
            for name, key, rows, columns in layer
        ),
        Piece("model.norm.weight", "decoder.final_layernorm.weight", None, np.arange(model.hidden)),
        *([] if model.tied else [Piece("lm_head.weight", OUTPUT, None, vocabulary, (model.hidden,))]),
    ]


def _layer(spec: Spec) -> Iterator[tuple[str, str, Array, Shape]]:
    model, biased = spec.model, has_all_biases(spec)
    hidden, ffn, head = np.arange(model.hidden), np.arange(model.ffn), np.arange(model.head_dim)
    # transformers turns a head's two halves against each other, and the interleaved RoPE turns neighbours.
    turned = np.concatenate([head[::2], head[1::2]]) if spec.megatron.get("rotary_interleaved") else head
    # Each group has its queries, its key and its value side by side.
    fused = np.arange((model.heads + 2 * model.query_groups) * model.head_dim)
    groups = fused.reshape(model.query_groups, -1, model.head_dim)
    attention = {"q": groups[:, :-2][..., turned], "k": groups[:, -2][..., turned], "v": groups[:, -1]}
    # A checkpoint has all gates before all ups, though each tensor rank holds some of both.
    mlp = {"gate": ffn, "up": model.ffn + ffn} if model.activation == "swiglu" else {"up": ffn}

    yield "input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight", hidden, ()
    for name, rows in attention.items():
        yield from _linear(
            f"self_attn.{name}_proj", "self_attention.linear_qkv", rows.ravel(), model.hidden, has_qkv_bias(spec)
        )
    for name in "qk" * model.qk_norm:
        yield f"self_attn.{name}_norm.weight", f"self_attention.{name}_layernorm.weight", turned, ()
    yield from _linear("self_attn.o_proj", "self_attention.linear_proj", hidden, model.heads * model.head_dim, biased)
    yield "post_attention_layernorm.weight", "mlp.linear_fc1.layer_norm_weight", hidden, ()
    for name, rows in mlp.items():
        yield from _linear(f"mlp.{name}_proj", "mlp.linear_fc1", rows, model.hidden, biased)
    yield from _linear("mlp.down_proj", "mlp.linear_fc2", hidden, model.ffn, biased)


def _linear(name: str, key: str, rows: Array, columns: int, biased: bool) -> Iterator[tuple[str, str, Array, Shape]]:
    yield f"{name}.weight", f"{key}.weight", rows, (columns,)
    if biased:
        yield f"{name}.bias", f"{key}.bias", rows, ()


def megatron_shapes(spec: Spec) -> dict[str, Shape]:
    """Of a checkpoint's weights, without the vocabulary's padding."""
    rows: dict[str, int] = {}
    shapes = {}
    for piece in (each for each in pieces(spec) if not each.layer):
        rows[piece.key] = rows.get(piece.key, 0) + len(piece.rows)
        shapes[piece.key] = (*([] if piece.layer is None else [spec.model.layers]), rows[piece.key], *piece.columns)
    if spec.megatron.get("attention_output_gate"):
        for key in (key for key in shapes if key.endswith(("linear_qkv.weight", "linear_qkv.bias"))):
            layers, count, *columns = shapes[key]
            shapes[key] = (layers, count + spec.model.heads * spec.model.head_dim, *columns)
    return shapes


def mismatch(wanted: Mapping[str, Shape], found: Mapping[str, Shape]) -> str | None:
    """What keeps `found` from being that model's weights. The vocabulary may have more rows."""
    if missing := sorted(wanted.keys() - found.keys()):
        return f"it lacks {some(missing)}"
    if surplus := sorted(found.keys() - wanted.keys()):
        return f"the spec's model has no place for {some(surplus)}"
    for name, shape in wanted.items():
        is_vocabulary = name in (*VOCABULARY_KEYS, "model.embed_tokens.weight", "lm_head.weight")
        if found[name] != shape and not (is_vocabulary and found[name][1:] == shape[1:] and found[name] > shape):
            return f"its {name} has the shape {list(found[name])}, and the spec's model needs {list(shape)}"
    return None


def some(names: list[str]) -> str:
    """Return the first few names, and the number of the others."""
    return either(names) if len(names) <= 3 else f"{', '.join(names[:3])} and {len(names) - 3} more"
