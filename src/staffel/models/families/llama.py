"""Llama and SmolLM2, and Mistral, which is a Llama with a sliding window and no biases."""

from typing import Any, ClassVar

from staffel.models.families.base import Config, ExportHints, Family
from staffel.spec.schema.trainer import Spec


class Llama(Family):
    name = "Llama"


class Mistral(Family):
    name = "Mistral"
    features = ("swiglu", "window_size")
    defaults: ClassVar[Config] = {"num_key_value_heads": 8, "sliding_window": 4096}
    bias_fields = ()
    layer_types = ("full_attention", "sliding_attention")

    def hf_config(self, spec: Spec) -> dict[str, Any]:
        # megatron's window excludes the current token, and that of transformers includes it.
        window = spec.megatron.get("window_size")
        return super().hf_config(spec) | {"sliding_window": window[0] + 1 if window else None}

    def sliding_layers(self, config: Config) -> int:
        if not config["sliding_window"]:
            return 0
        kinds = config.get("layer_types")
        return kinds.count("sliding_attention") if kinds else config["num_hidden_layers"]

    def is_preferred(self, spec: Spec, hints: ExportHints) -> bool:
        return hints.original_type == self.model_type
