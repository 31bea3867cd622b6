"""Granite, which is supported only as a Llama with another scale on the attention scores."""

import math
from typing import Any, ClassVar

from staffel.models.families.base import Config, Family
from staffel.spec.schema.trainer import Spec

# The trainer has none of these factors.
_NEUTRAL_MULTIPLIERS = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)


class Granite(Family):
    name = "Granite"
    features = (*Family.features, "softmax_scale")
    defaults: ClassVar[Config] = {"attention_multiplier": 1.0, **_NEUTRAL_MULTIPLIERS}
    own_fields = tuple(defaults)

    def unsupported(self, config: Config) -> list[str]:
        fields = [field for field in _NEUTRAL_MULTIPLIERS if config[field] != 1]
        scale = config["attention_multiplier"]
        if type(scale) not in (int, float) or not 0 < scale < math.inf:
            fields.append("attention_multiplier")
        return super().unsupported(config) + [f"{field}={config[field]}" for field in fields]

    def spec_keys(self, config: Config) -> dict[str, Any]:
        return super().spec_keys(config) | {"megatron.softmax_scale": config["attention_multiplier"]}

    def hf_config(self, spec: Spec) -> dict[str, Any]:
        scale = spec.megatron.get("softmax_scale") or spec.model.head_dim**-0.5
        return super().hf_config(spec) | {"attention_multiplier": float(scale), **_NEUTRAL_MULTIPLIERS}
