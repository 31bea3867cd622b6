"""Reads a Hugging Face model's config.json as spec keys, and writes one for an export. The families do the mapping."""

import json
import math
from typing import Any

from staffel.data.model_files import CONFIG, is_hub_name, model_file, read_settings
from staffel.data.tokenizer.files import token_names
from staffel.errors import InputError
from staffel.models.families.base import (
    ROPE_SCALING_FIELDS,
    SIZE_FIELDS,
    Config,
    ExportHints,
    Family,
    rope_parameters,
    rope_type,
)
from staffel.models.families.registry import DENSE_FAMILIES, FAMILIES, export_family
from staffel.spec.findings import join_with_or
from staffel.spec.loading.text_files import truncated
from staffel.spec.schema.trainer import Spec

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


def read_config(source: str) -> dict[str, Any]:
    """Return a model's config with its family's defaults. Raise InputError for what the trainer cannot compute."""
    if (path := model_file(source, CONFIG)) is None:
        raise InputError(f"it gives no {CONFIG}. Check the name.")
    given = read_settings(path)
    for wanted, (types, names) in _TYPES.items():
        for name in (name for name in names if given.get(name) is not None and type(given[name]) not in types):
            raise InputError(f"its {CONFIG} has {name}={truncated(json.dumps(given[name]))}, which must be {wanted}.")
    family = family_in(given)
    config = family.with_defaults(given)
    if unsupported := family.unsupported(config):
        raise InputError(f"its {CONFIG} has {' and '.join(unsupported)}, which the trainer cannot compute.")
    _check_numbers(config)
    return config


def family_in(config: Config) -> Family:
    """Return the family that a config names. Raise InputError unless it is a causal language model of a known one."""
    model_type, classes = str(config.get("model_type")), config.get("architectures") or []
    if model_type not in FAMILIES or any(str(name).lower() != f"{model_type}forcausallm" for name in classes):
        raise InputError(
            f"the architecture {join_with_or(classes or [model_type])} is not supported "
            f"with model_type {model_type!r}. "
            f"Staffel takes a causal language model of {join_with_or(family.name for family in FAMILIES.values())}."
        )
    return FAMILIES[model_type]


def _check_numbers(config: Config) -> None:
    if missing := [name for name in SIZE_FIELDS.values() if type(config.get(name)) is not int or config[name] < 1]:
        raise InputError(f"its {CONFIG} does not give {join_with_or(missing)} as a whole number.")
    rope = rope_parameters(config)
    numbers = {"rms_norm_eps": config["rms_norm_eps"], "rope_theta": rope["rope_theta"]}
    if rope_type(rope) == "llama3":
        numbers |= {f"rope_scaling.{name}": rope.get(name) for name in ROPE_SCALING_FIELDS.values()}
    missing = [name for name, value in numbers.items() if type(value) not in (int, float) or not 0 < value < math.inf]
    if missing:
        raise InputError(f"its {CONFIG} does not give {join_with_or(missing)} as a number above 0.")


def model_keys(config: Config) -> dict[str, Any]:
    """Return the spec keys that the result of `read_config` decides."""
    family = family_in(config)
    return family.spec_keys(config) | ({} if family in DENSE_FAMILIES else {"model.family": family.model_type})


def sliding_window(config: Config) -> int | None:
    """Return how many tokens some layer sees at most, or None if every layer sees all."""
    return config["sliding_window"] if family_in(config).sliding_layers(config) else None


def export_config(spec: Spec, dtype: str, original: Config, *, has_qwen_tokenizer: bool) -> dict[str, Any]:
    """Return the config of an export. `original` is that of the model that the run started from, or empty."""
    window = {} if spec.megatron.get("window_size") else _original_window(original, spec.model.seq)
    family = export_family(spec, ExportHints(original.get("model_type"), bool(window), has_qwen_tokenizer))
    longest = max(spec.model.seq, original.get("max_position_embeddings") or 0)
    return family.hf_config(spec) | {"max_position_embeddings": longest, "torch_dtype": dtype} | window


def _original_window(original: Config, seq: int) -> dict[str, Any]:
    """Return the fields that give each layer the window that it had. No sample of the run has reached beyond it."""
    window = sliding_window(family_in(original).with_defaults(original)) if original else None
    if not window:
        return {}
    names = ("use_sliding_window", "max_window_layers", "layer_types")
    return {"sliding_window": max(window, seq), **{name: original[name] for name in names if name in original}}


def tokenizer_keys(source: str, config: Config) -> dict[str, Any]:
    """Return `data.tokenizer` and `data.eod`. As in `staffel tokenize`, the tokenizer's own end token wins."""
    if is_hub_name(source) or model_file(source, "tokenizer.json"):
        tokenizer = source
    elif sentencepiece := model_file(source, "tokenizer.model"):
        tokenizer = str(sentencepiece)
    else:
        return {}
    token = token_names(read_settings(model_file(source, "tokenizer_config.json"))).get("eos_token")
    added = read_settings(model_file(source, "tokenizer.json")).get("added_tokens") if token else []
    added = added if isinstance(added, list) else []
    named = [entry for entry in added if isinstance(entry, dict) and entry.get("content") == token]
    eod = named[0].get("id") if named else config.get("eos_token_id")
    return {"data.tokenizer": tokenizer, "data.eod": eod[0] if isinstance(eod, list) and eod else eod}
