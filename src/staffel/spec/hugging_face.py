"""Reads a Hugging Face model's config.json as spec keys."""

import importlib.util
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from staffel.bundled.extras import install_extra
from staffel.errors import InputError
from staffel.spec.findings import either
from staffel.spec.text import LOOKALIKE, clipped, culprit, read_text

CONFIG = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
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
    "a whole number": ((int,), ("num_key_value_heads", "head_dim", "sliding_window", "max_window_layers")),
    "true or false": ((bool, int), ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window")),
    "a list": ((list,), ("architectures", "layer_types")),
    "an object": ((dict,), ("rope_scaling", "rope_parameters")),
}
# The largest tokenizers have some tens of MiB, and so has the index of a model with hundreds of experts.
_MOST_BYTES_BY_NAME, _MOST_JSON_BYTES = {"tokenizer.json": 256 << 20, CONFIG: 16 << 20}, 64 << 20
_ROPE_SCALING = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_seq": "original_max_position_embeddings",
}


def is_hub_name(source: str) -> bool:
    return bool(_HUB_NAME.fullmatch(source)) and not Path(source).exists()


def hub() -> Any:
    if not importlib.util.find_spec("huggingface_hub"):
        install_extra("data")
        importlib.invalidate_caches()
    try:
        import huggingface_hub
    except ImportError:
        raise InputError("A model's name needs Staffel's `data` extra.") from None
    return huggingface_hub


def file_of(source: str, name: str) -> Path | None:
    """`source` is a directory or a name on the Hub."""
    if not is_hub_name(source):
        return path if (path := Path(source, name)).is_file() else None
    try:
        return Path(hub().hf_hub_download(source, name))
    except (OSError, ValueError, hub().errors.EntryNotFoundError):
        return None


def read_settings(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    text = read_text(path, _MOST_BYTES_BY_NAME.get(path.name, _MOST_JSON_BYTES))
    try:
        if isinstance(content := json.loads(text), dict):
            return content
    except json.JSONDecodeError as error:
        hint = culprit(text[error.pos : error.pos + 1], LOOKALIKE)
        raise InputError(
            f"{path} is damaged: it is not a JSON object (line {error.lineno}: {error.msg}).{hint}"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} is damaged: a number is too long, or it is nested too deeply.") from None
    raise InputError(f"{path} is damaged: it is not a JSON object.")


def read_config(source: str) -> dict[str, Any]:
    """With its family's defaults. Raises InputError for what the trainer cannot compute."""
    if (path := file_of(source, CONFIG)) is None:
        raise InputError(f"it gives no {CONFIG}. Check the name, the connection, and for a gated model HF_TOKEN.")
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
    config: dict[str, Any] = _COMMON | _FAMILIES[family] | given
    config["rope"] = {
        "rope_theta": config["rope_theta"],
        **(given.get("rope_scaling") or given.get("rope_parameters") or {}),
    }
    if unsupported := _unsupported(config):
        raise InputError(f"its {CONFIG} has {' and '.join(unsupported)}, which the trainer cannot compute.")
    if missing := [name for name in _SIZES.values() if type(config.get(name)) is not int or config[name] < 1]:
        raise InputError(f"its {CONFIG} does not give {either(missing)} as a whole number.")
    numbers = {"rms_norm_eps": config["rms_norm_eps"], "rope_theta": config["rope"]["rope_theta"]}
    if _rope_type(config["rope"]) == "llama3":
        numbers |= {f"rope_scaling.{name}": config["rope"].get(name) for name in _ROPE_SCALING.values()}
    if missing := [name for name, it in numbers.items() if type(it) not in (int, float) or not 0 < it < math.inf]:
        raise InputError(f"its {CONFIG} does not give {either(missing)} as a number above 0.")
    return config


def _unsupported(config: Mapping[str, Any]) -> list[str]:
    rope = config["rope"]
    found = {
        "hidden_act": (config["hidden_act"], ("silu", "swish")),
        "rope_type": (_rope_type(rope), ("default", "llama3")),
        "partial_rotary_factor": (rope.get("partial_rotary_factor", config.get("partial_rotary_factor")), (None, 1)),
        "rope_interleaved": (config.get("rope_interleaved"), (None, False)),
    }
    faults = [f"{name}={value}" for name, (value, allowed) in found.items() if value not in allowed]
    return faults + ["a quantization_config"] * bool(config.get("quantization_config"))


def _rope_type(rope: Mapping[str, Any]) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def model_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    family, rope, heads = config["model_type"], config["rope"], config["num_attention_heads"]
    # Only these two read the switches. Their attention's bias includes its output's.
    switches = {"llama": ("attention_bias", "mlp_bias"), "qwen3": ("attention_bias",)}.get(family, ())
    scaling = _ROPE_SCALING if _rope_type(rope) == "llama3" else {}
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
    """How many tokens some layer sees at most, if it does not see all."""
    if config["model_type"] == "llama":
        return None
    if config["model_type"] != "mistral":
        kinds = config.get("layer_types")
        slides = (
            "sliding_attention" in kinds if kinds else (config["max_window_layers"] or 0) < config["num_hidden_layers"]
        )
        return config["sliding_window"] if config.get("use_sliding_window") and slides else None
    return config["sliding_window"]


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
