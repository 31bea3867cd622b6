"""Sorts every field of a Hugging Face config.json into those that are read, those that are harmless, and the refused.

The lists follow transformers 5's configuration and modelling code of each family.
"""

import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from staffel.convert.hugging_face.hf_config import family_in
from staffel.data.model_files import CONFIG
from staffel.errors import InputError
from staffel.models.families.base import ROPE_SCALING_FIELDS, rope_parameters, rope_type
from staffel.spec.loading.text_files import truncated

# The families read these. One that belongs to another family has no effect, there as in transformers.
READ = {
    *("architectures", "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "tie_word_embeddings"),
    *("attention_bias", "mlp_bias", "max_position_embeddings", "quantization_config", "rope_theta", "rope_scaling"),
    *("rope_parameters", "partial_rotary_factor", "rope_interleaved", "sliding_window", "use_sliding_window"),
    *("max_window_layers", "layer_types"),
}
# No value of these changes the logits. A name may be a pattern.
HARMLESS = (
    # Where the model came from, and how it is stored or loaded.
    *("_*", "*_version", "name_or_path", "model_name", "base_model*", "license", "unsloth_*", "transformers.js_config"),
    *("dtype", "torch_dtype", "use_bfloat16", "attn_implementation", "experts_implementation", "use_flash_att*"),
    *("is_llama_config", "fusion_config", "pretraining_tp", "chunk_size_feed_forward", "torchscript", "tf_legacy_loss"),
    # How it was trained. The spec has the new run's recipe.
    *("initializer_range", "*dropout", "*dropout_prob", "*_pdrop", "gradient_checkpointing", "loss_type"),
    # Its tokenizer, and other names for its context length.
    *("*_token_id", "tokenizer_class", "tokenizer_padding_side", "tokenizer_model_max_length", "prefix"),
    *("max_sequence_length", "max_seq_len*", "model_max_length", "seq_length", "n_positions"),
    # What a call returns, and the settings of heads and models that a causal language model does not have.
    *("output_attentions", "output_hidden_states", "return_dict", "id2label", "label2id", "num_labels", "problem_type"),
    *("finetuning_task", "task_specific_params", "is_decoder"),
    # Generation.
    *("use_cache", "cache_implementation", "max_length", "min_length", "max_new_tokens", "do_sample", "early_stopping"),
    *("num_beams", "num_beam_groups", "temperature", "top_k", "top_p", "typical_p", "*_penalty", "*_cutoff"),
    *("*no_repeat_ngram_size", "bad_words_ids", "*suppress_tokens", "num_return_sequences", "output_scores"),
    *("return_dict_in_generate", "remove_invalid_values", "*assistant_*", "target_lookbehind"),
)
_COMMON_ROPE_FIELDS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_MOST_NAMED = 8


def require_known_fields(config: Mapping[str, Any]) -> None:
    """Raise InputError if a field of what `read_config` gave may change the logits, and Staffel does not read it."""
    fields = [(name, value) for name, value in config.items() if not _is_followed(name, value, config)]
    if fields := [*fields, *_unread_of_rope(config)]:
        named = ", ".join(truncated(f"{name}={json.dumps(value)}") for name, value in fields[:_MOST_NAMED])
        raise InputError(
            f"its {CONFIG} has {named}{' and more' * (len(fields) > _MOST_NAMED)}, which may change what the model "
            "computes, and which the trainer would not follow. If you know that a field has no effect, "
            f"remove it from {CONFIG} in a copy of the model, and name that directory."
        )


def _is_followed(name: str, value: Any, config: Mapping[str, Any]) -> bool:
    """Return whether the trainer computes what the field says."""
    if name == "is_causal":
        return bool(value)
    if value is None or value is False or value in ({}, []):
        # A feature that the stock architecture does not have is switched off.
        return True
    if name == "layer_types":
        kinds = tuple(family_in(config).layer_types)
        return len(value) == config["num_hidden_layers"] and all(kind in kinds for kind in value)
    if name == "auto_map":
        # Any other class is the model's own code, which need not compute what the stock architecture does.
        return isinstance(value, dict) and value.keys() == {"AutoTokenizer"}
    if name == "original_max_position_embeddings":
        # transformers puts it above the one among the RoPE's parameters.
        return rope_parameters(config).get(name, value) == value
    is_read = name in READ or name in family_in(config).own_fields
    return is_read or any(fnmatchcase(name, pattern) for pattern in HARMLESS)


def _unread_of_rope(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield RoPE's fields that are not followed. transformers drops `rope_parameters` beside a `rope_scaling`."""
    rope = rope_parameters(config)
    rope |= dict.fromkeys(("rope_type", "type"), rope_type(rope))
    known = (*_COMMON_ROPE_FIELDS, *(ROPE_SCALING_FIELDS.values() if rope["rope_type"] == "llama3" else ()))
    for section in ("rope_scaling", "rope_parameters"):
        for name, value in (config.get(section) or {}).items():
            if value is not None and (name not in known or value != rope.get(name)):
                yield f"{section}.{name}", value
