"""Qwen2, with biases on the queries, keys and values, and Qwen3, with a norm on each head's queries and keys."""

from typing import Any, ClassVar

from staffel.models.families.base import Config, ExportHints, Family
from staffel.spec.schema.trainer import Spec


class _Qwen(Family):
    defaults: ClassVar[Config] = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
    layer_types = ("full_attention", "sliding_attention")

    def sliding_layers(self, config: Config) -> int:
        if not (config.get("use_sliding_window") and config["sliding_window"]):
            return 0
        if kinds := config.get("layer_types"):
            return kinds.count("sliding_attention")
        return max(0, config["num_hidden_layers"] - (config["max_window_layers"] or 0))


class Qwen2(_Qwen):
    name = "Qwen2"
    features = ("swiglu", "qkv_bias")
    required_features = ("qkv_bias",)
    bias_fields = ()

    def hf_config(self, spec: Spec) -> dict[str, Any]:
        config = super().hf_config(spec)
        del config["attention_bias"]
        return config

    def is_preferred(self, spec: Spec, hints: ExportHints) -> bool:
        # transformers 5 gives a Qwen2 its own tokenizer, whatever the files say. vLLM ignores its head_dim.
        has_usual_heads = spec.model.heads * spec.model.head_dim == spec.model.hidden
        return (hints.has_qwen_tokenizer and has_usual_heads) or hints.original_has_window


class Qwen3(_Qwen):
    name = "Qwen3"
    features = ("swiglu", "qkv_bias", "qk_norm")
    required_features = ("qk_norm",)
    defaults: ClassVar[Config] = {**_Qwen.defaults, "head_dim": 128}
    bias_fields = ("attention_bias",)
