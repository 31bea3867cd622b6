"""SmolLM3, a Llama in which some layers have no RoPE. Despite its name, `no_rope_layers` marks those that have it."""

from typing import Any, ClassVar

from staffel.models.families.base import Config, Family
from staffel.spec.schema.trainer import MAX_LAYERS, Spec


class SmolLM3(Family):
    name = "SmolLM3"
    features = (*Family.features, "no_rope_freq")
    defaults: ClassVar[Config] = {
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2_000_000.0,
        "no_rope_layer_interval": 4,
    }
    own_fields = ("no_rope_layers", "no_rope_layer_interval")

    def unsupported(self, config: Config) -> list[str]:
        has_rope, interval = config.get("no_rope_layers"), config["no_rope_layer_interval"]
        faults = super().unsupported(config)
        if config.get("use_sliding_window") and config.get("sliding_window"):
            faults.append("a sliding window in the layers without RoPE")
        if has_rope is None and not (type(interval) is int and interval > 0):
            faults.append(f"no_rope_layer_interval={interval}")
        is_complete = isinstance(has_rope, list) and len(has_rope) == config.get("num_hidden_layers")
        if has_rope is not None and not is_complete:
            faults.append("no_rope_layers without one entry a layer")
        return faults

    def spec_keys(self, config: Config) -> dict[str, Any]:
        numbers = range(1, min(config["num_hidden_layers"], MAX_LAYERS) + 1)
        has_rope = config.get("no_rope_layers") or [number % config["no_rope_layer_interval"] for number in numbers]
        lacks_rope = [int(not flag) for flag in has_rope]
        return super().spec_keys(config) | {"megatron.no_rope_freq": any(lacks_rope) and lacks_rope}

    def hf_config(self, spec: Spec) -> dict[str, Any]:
        lacks_rope = spec.megatron.get("no_rope_freq") or [0] * spec.model.layers
        return super().hf_config(spec) | {"no_rope_layers": [int(not flag) for flag in lacks_rope]}
