"""Reads a Hugging Face model's config.json as spec keys."""

import json
import math
from collections.abc import Mapping
from typing import Any

from staffel.data.model_files import CONFIG, file_of, is_hub_name, read_settings
from staffel.errors import InputError
from staffel.spec.findings import either
from staffel.spec.loading.spec_text import clipped

_COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 10_000.0}
# The families, each with what transformers assumes where a config is silent. SmolLM2 is a Llama.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
}
_SIZES = {
    "model.layers": "num_hidden_layers",
    "model.hidden": "hidden_size",
    "model.ffn": "intermediate_size",
    "model.heads": "num_attention_heads",
    "model.vocab": "vocab_size",
}
# Of the optional fields that are read, what each must be unless it is null.
_TYPES: dict[str, tuple[tuple[type, ...], tuple[str, ...]]] = {
    "a whole number": (
        (int,),
        ("num_key_value_heads", "head_dim", "sliding_window", "max_window_layers", "max_position_embeddings"),
    ),
    "true or false": ((bool, int), ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window")),
    "a list": ((list,), ("architectures", "layer_types")),
    "an object": ((dict,), ("rope_scaling", "rope_parameters")),
}
ROPE_SCALING = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_seq": "original_max_position_embeddings",
}


def read_config(source: str) -> dict[str, Any]:
    """With its family's defaults. Raises InputError for what the trainer cannot compute."""
    if (path := file_of(source, CONFIG)) is None:
        raise InputError(f"it gives no {CONFIG}. Check the name.")
    given = read_settings(path)
    for wanted, (types, names) in _TYPES.items():
        for name in (name for name in names if given.get(name) is not None and type(given[name]) not in types):
            raise InputError(f"its {CONFIG} has {name}={clipped(json.dumps(given[name]))}, which must be {wanted}.")
    family, classes = str(given.get("model_type")), given.get("architectures") or []
    if family not in _FAMILIES or any(str(name).lower() != f"{family}forcausallm" for name in classes):
        raise InputError(
            f"the architecture {either(classes or [family])} is not supported with model_type {family!r}. "
            "Staffel takes Llama, Mistral, Qwen2, Qwen3 and SmolLM2 as causal language models."
        )
    config = with_defaults(given)
    rope = rope_of(config)
    if unsupported := _unsupported(config):
        raise InputError(f"its {CONFIG} has {' and '.join(unsupported)}, which the trainer cannot compute.")
    if missing := [name for name in _SIZES.values() if type(config.get(name)) is not int or config[name] < 1]:
        raise InputError(f"its {CONFIG} does not give {either(missing)} as a whole number.")
    numbers = {"rms_norm_eps": config["rms_norm_eps"], "rope_theta": rope["rope_theta"]}
    if rope_type(rope) == "llama3":
        numbers |= {f"rope_scaling.{name}": rope.get(name) for name in ROPE_SCALING.values()}
    if missing := [name for name, it in numbers.items() if type(it) not in (int, float) or not 0 < it < math.inf]:
        raise InputError(f"its {CONFIG} does not give {either(missing)} as a number above 0.")
    return config


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of a supported family, with what transformers assumes where it is silent."""
    return {**_COMMON, **_FAMILIES[given["model_type"]], **given}


def _unsupported(config: Mapping[str, Any]) -> list[str]:
    rope = rope_of(config)
    found = {
        "hidden_act": (config["hidden_act"], ("silu", "swish")),
        "rope_type": (rope_type(rope), ("default", "llama3")),
        "partial_rotary_factor": (rope.get("partial_rotary_factor", config.get("partial_rotary_factor")), (None, 1)),
        "rope_interleaved": (config.get("rope_interleaved"), (None, False)),
    }
    faults = [f"{name}={value}" for name, (value, allowed) in found.items() if value not in allowed]
    return faults + ["a quantization_config"] * bool(config.get("quantization_config"))


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the RoPE's parameters, whether they stand where transformers 4 or 5 puts them."""
    return {"rope_theta": config["rope_theta"], **(config.get("rope_scaling") or config.get("rope_parameters") or {})}


def rope_type(rope: Mapping[str, Any]) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def model_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    family, rope, heads = config["model_type"], rope_of(config), config["num_attention_heads"]
    # Only these two read the switches. Their attention's bias includes its output's.
    switches = {"llama": ("attention_bias", "mlp_bias"), "qwen3": ("attention_bias",)}.get(family, ())
    scaling = ROPE_SCALING if rope_type(rope) == "llama3" else {}
    return {
        **{key: config[name] for key, name in _SIZES.items()},
        "model.query_groups": config.get("num_key_value_heads") or heads,
        "model.head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "model.activation": "swiglu",
        "model.tied": bool(config["tie_word_embeddings"]),
        "model.norm_eps": config["rms_norm_eps"],
        "model.rope_base": rope["rope_theta"],
        "model.rope_scaling.factor": 1.0,
        **{f"model.rope_scaling.{key}": rope.get(name) for key, name in scaling.items()},
        "model.qk_norm": family == "qwen3",
        "model.qkv_bias": family == "qwen2",
        "megatron.add_bias_linear": any(map(config.get, switches)),
    }


def window_of(config: Mapping[str, Any]) -> int | None:
    """Return how many tokens some layer sees at most, or None if every layer sees all."""
    return config["sliding_window"] if sliding_layers(config) else None


def sliding_layers(config: Mapping[str, Any]) -> int:
    """Return how many layers have the sliding window."""
    family, layers = config["model_type"], config["num_hidden_layers"]
    may_slide = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    if not (may_slide and config["sliding_window"]):
        return 0
    if kinds := config.get("layer_types"):
        return kinds.count("sliding_attention")
    return layers if family == "mistral" else max(0, layers - (config["max_window_layers"] or 0))


def tokenizer_keys(source: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The end token is the one that `staffel tokenize` takes: the tokenizer's own comes before the config's."""
    if is_hub_name(source) or file_of(source, "tokenizer.json"):
        tokenizer = source
    elif sentencepiece := file_of(source, "tokenizer.model"):
        tokenizer = str(sentencepiece)
    else:
        return {}
    token = read_settings(file_of(source, "tokenizer_config.json")).get("eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    added = read_settings(file_of(source, "tokenizer.json")).get("added_tokens") if token else []
    added = added if isinstance(added, list) else []
    named = [each for each in added if isinstance(each, dict) and each.get("content") == token]
    eod = named[0].get("id") if named else config.get("eos_token_id")
    return {"data.tokenizer": tokenizer, "data.eod": eod[0] if isinstance(eod, list) and eod else eod}
