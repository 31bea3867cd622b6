"""Arcee, a Llama whose MLP has no gate. The trainer computes it with GELU, and not with its default squared ReLU."""

from typing import Any, ClassVar

from staffel.models.families.base import Config, Family
from staffel.spec.schema.trainer import Spec

# megatron's fused GELU is the tanh approximation, and needs biases.
_TANH_GELU = "gelu_pytorch_tanh"


class Arcee(Family):
    name = "Arcee"
    features = ("gelu", "qkv_bias", "add_bias_linear")
    defaults: ClassVar[Config] = {"hidden_act": "relu2", "rms_norm_eps": 1e-5}
    activations = ("gelu", _TANH_GELU)

    def spec_keys(self, config: Config) -> dict[str, Any]:
        keys, is_tanh = super().spec_keys(config), config["hidden_act"] == _TANH_GELU
        keys["megatron.add_bias_linear"] |= is_tanh
        return keys | {"model.activation": "gelu", "megatron.bias_activation_fusion": is_tanh}

    def hf_config(self, spec: Spec) -> dict[str, Any]:
        is_tanh = spec.megatron.get("bias_activation_fusion")
        return super().hf_config(spec) | {"hidden_act": _TANH_GELU if is_tanh else "gelu"}
