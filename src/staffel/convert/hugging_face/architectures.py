"""Finds the stock architecture of transformers that computes what a spec's model does, and writes its config."""

from collections.abc import Mapping
from typing import Any

from staffel.convert.hugging_face.hf_config import window_of, with_defaults
from staffel.convert.hugging_face.weight_names import has_all_biases, has_qkv_bias
from staffel.errors import InputError
from staffel.spec.schema.trainer import Spec

# What each can do beyond a plain Llama. The first that can do it all is taken.
_ARCHITECTURES = {
    "Llama": {"swiglu", "qkv_bias", "add_bias_linear"},
    "Qwen3": {"swiglu", "qkv_bias", "qk_norm"},
    "Mistral": {"swiglu", "window_size"},
    "Granite": {"swiglu", "qkv_bias", "add_bias_linear", "softmax_scale"},
    "SmolLM3": {"swiglu", "qkv_bias", "add_bias_linear", "no_rope_freq"},
    "Arcee": {"gelu", "qkv_bias", "add_bias_linear"},
}
# Under `megatron:`, these change how a model is trained and not what it computes, or the order of rows makes up for
# them. Any other field has to be found above.
NEUTRAL_FIELDS = {
    *("activation_func_fp8_input_store", "apply_rope_fusion", "attention_backend", "attention_dropout"),
    *("attention_softmax_in_fp32", "batch_p2p_sync", "bias_activation_fusion", "bias_dropout_fusion"),
    *("clone_scatter_output_in_embedding", "cp_comm_type", "cross_entropy_fusion_impl", "cross_entropy_loss_fusion"),
    *("disable_parameter_transpose_cache", "distribute_saved_activations", "embedding_init_method_std"),
    *("first_last_layers_bf16", "fp8", "fp8_recipe", "fp8_wgrad", "gradient_accumulation_fusion", "hidden_dropout"),
    *("masked_softmax_fusion", "memory_efficient_layer_norm", "num_layers_at_end_in_bf16"),
    *("num_layers_at_start_in_bf16", "overlap_p2p_comm_warmup_flush", "persist_layer_norm", "recompute_method"),
    *("recompute_modules", "recompute_num_layers", "rotary_interleaved", "tp_only_amax_red"),
}
_KEYS = {"gelu": "model.activation=gelu", "qkv_bias": "model.qkv_bias", "qk_norm": "model.qk_norm"}


def architecture(spec: Spec) -> str:
    """Raises InputError if there is none."""
    fields = {name for name, value in spec.megatron.items() if value} - NEUTRAL_FIELDS
    needs = {spec.model.activation, *fields}
    needs |= {name for name in ("qkv_bias", "qk_norm") if getattr(spec.model, name)}
    window = spec.megatron.get("window_size")
    if not window or (window[0] >= 0 and window[1] == 0):
        for name, abilities in _ARCHITECTURES.items():
            if needs <= abilities:
                return name
    alone = needs.difference(*_ARCHITECTURES.values())
    keys = sorted(_KEYS.get(name, f"megatron.{name}") for name in alone or needs - {"swiglu"})
    raise InputError(
        f"No stock architecture of transformers has {' together with '.join(keys)}, so an export would compute "
        "something else. The checkpoints load in megatron-core as they are."
    )


def config_of(spec: Spec, dtype: str, original: Mapping[str, Any], *, has_qwen_tokenizer: bool) -> dict[str, Any]:
    """`original` is the config that the run started from, if any.

    RoPE stands under the keys of transformers 4, which 5 reads too. Version 4 would ignore 5's, and take 10,000.
    """
    model, name = spec.model, architecture(spec)
    config = {
        "vocab_size": model.vocab,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.query_groups,
        "head_dim": model.head_dim,
        "hidden_act": _activation(spec),
        "max_position_embeddings": max(model.seq, original.get("max_position_embeddings") or 0),
        "rms_norm_eps": model.norm_eps,
        "rope_theta": model.rope_base,
        "rope_scaling": _rope_scaling(spec),
        "tie_word_embeddings": model.tied,
        "attention_bias": has_qkv_bias(spec),
        "mlp_bias": has_all_biases(spec),
        "initializer_range": model.init_std,
        "torch_dtype": dtype,
        **_particulars(spec),
    }
    window = {} if spec.megatron.get("window_size") else _window_of_the_original(original, model.seq)
    if name == "Llama" and not config["mlp_bias"]:
        # transformers 5 gives a Qwen2 its own tokenizer, whatever the files say. vLLM ignores its head_dim.
        is_like_qwen2 = has_qwen_tokenizer and model.heads * model.head_dim == model.hidden
        if config["attention_bias"] and (is_like_qwen2 or window):
            name = "Qwen2"
            del config["attention_bias"]
        elif not config["attention_bias"] and original.get("model_type") == "mistral":
            name, config["sliding_window"] = "Mistral", None
    return {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower(), **config, **window}


def _window_of_the_original(original: Mapping[str, Any], seq: int) -> dict[str, Any]:
    """Return the fields that give each layer the window that it had. No sample of the run has reached beyond it."""
    if not original or not (window := window_of(with_defaults(original))):
        return {}
    names = ("use_sliding_window", "max_window_layers", "layer_types")
    return {"sliding_window": max(window, seq), **{name: original[name] for name in names if name in original}}


def _activation(spec: Spec) -> str:
    if spec.model.activation == "swiglu":
        return "silu"
    # megatron's fused GELU is the tanh form.
    return "gelu_pytorch_tanh" if spec.megatron.get("bias_activation_fusion") else "gelu"


def _rope_scaling(spec: Spec) -> dict[str, Any] | None:
    scaling = spec.model.rope_scaling
    if scaling.factor == 1:
        return None
    return {
        "rope_type": "llama3",
        "factor": scaling.factor,
        "low_freq_factor": scaling.low_freq_factor,
        "high_freq_factor": scaling.high_freq_factor,
        "original_max_position_embeddings": scaling.original_seq,
    }


def _particulars(spec: Spec) -> dict[str, Any]:
    fields: dict[str, Any] = spec.megatron
    if window := fields.get("window_size"):
        # megatron counts the tokens before this one, and transformers counts this one too.
        return {"sliding_window": window[0] + 1}
    if scale := fields.get("softmax_scale"):
        neutral = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
        return {"attention_multiplier": float(scale), **neutral}
    if skipped := fields.get("no_rope_freq"):
        # Despite its name, transformers' list marks the layers that do turn.
        return {"no_rope_layers": [int(not each) for each in skipped]}
    return {}
