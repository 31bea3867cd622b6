"""Replaces megatron's linear layers with ones that have a frozen matrix and PEFT's adapters."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn import Parameter, functional

from staffel.convert.hugging_face.hf_tensors import row_indices
from staffel.models.lora import A, Adapter, B, adapters_by_matrix
from staffel.spec.schema.lora import Lora
from staffel.spec.schema.trainer import Spec
from staffel.train.model import frozen
from staffel.train.patches import megatron_core


class LoraLinear(torch.nn.Module):
    """A LoRA layer, which megatron builds without a matrix and `adapt` completes. It is never split over ranks.

    Where megatron fuses several of Hugging Face's matrices, each has its own A, B and dropout mask.
    """

    def __init__(
        self, columns: int, rows: int, *, config: TransformerConfig, bias: bool, skip_bias_add: bool, **_: Any
    ) -> None:
        super().__init__()
        self._shape, self._returns_bias = (rows, columns), skip_bias_add
        self._tensor_options: dict[str, Any] = {"dtype": config.params_dtype, "device": torch.cuda.current_device()}
        self.bias = Parameter(torch.zeros(rows, **self._tensor_options)) if bias else None

    def adapt(self, key: str, layer: int, adapters: Sequence[Adapter], lora: Lora) -> None:
        self.key, self.layer, self._lora, rank = key, layer, lora, lora.rank or 0
        self.matrix = frozen.matrix_class(lora.base)(*self._shape, **self._tensor_options)
        self._rows = {
            adapter.target: torch.from_numpy(row_indices(adapter.adapted)).to(self._tensor_options["device"])
            for adapter in adapters
        }
        # The adapters are this module's own parameters, since its hook waits for their all-gather after an update.
        for target, rows in self._rows.items():
            self.register_parameter(A + target, Parameter(torch.zeros(rank, self._shape[1], **self._tensor_options)))
            self.register_parameter(B + target, Parameter(torch.zeros(len(rows), rank, **self._tensor_options)))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        flat = inputs.flatten(0, -2)
        outputs = self.matrix.times(flat)
        if self._rows:
            outputs.addmm_(self._times_a(flat), self._joined_b().t(), alpha=self._lora.scale)
        if self.bias is not None and not self._returns_bias:
            outputs += self.bias
        return outputs.view(*inputs.shape[:-1], -1), self.bias if self._returns_bias else None

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: dict[str, Any]) -> dict[str, Any]:
        own, replicas = self.state_dict(keep_vars=True), metadata["dp_cp_group"]
        return make_sharded_tensors_for_checkpoint(own, prefix, {}, sharded_offsets, dp_cp_group=replicas)

    def _times_a(self, inputs: Tensor) -> Tensor:
        """Return the inputs' products with all A matrices, side by side."""
        matrices = [getattr(self, A + target) for target in self._rows]
        if not (self.training and self._lora.dropout):
            return inputs @ torch.cat(matrices).t()
        return torch.cat([functional.dropout(inputs, self._lora.dropout, True) @ matrix.t() for matrix in matrices], 1)

    def _joined_b(self) -> Tensor:
        """Return the B matrices side by side, each in its rows of megatron's order, for a single product."""
        blank = torch.zeros(self._shape[0], self._lora.rank or 0, **self._tensor_options)
        return torch.cat(
            [blank.index_put((rows,), getattr(self, B + target)) for target, rows in self._rows.items()], 1
        )


def replace_linears(block: TransformerBlockSubmodules) -> None:
    for layer in block.layer_specs:
        attention, mlp = layer.submodules.self_attention.submodules, megatron_core.mlp_submodules(layer)
        attention.linear_qkv = attention.linear_proj = mlp.linear_fc1 = mlp.linear_fc2 = LoraLinear


def freeze_and_adapt(model: Any, spec: Spec) -> None:
    model.requires_grad_(False)
    adapters = adapters_by_matrix(spec)
    for layer in model.decoder.layers:
        for name, module in layer.named_modules():
            if isinstance(module, LoraLinear):
                key = f"decoder.layers.{name}.weight"
                module.adapt(key, layer.layer_number - 1, adapters[key], spec.lora)
    if model.pre_process:
        # A recomputed layer has a backward pass only if its input requires a gradient.
        model.embedding.register_forward_hook(lambda _module, _inputs, embedded: embedded.requires_grad_())


def find_lora_linears(chunks: Iterable[torch.nn.Module]) -> list[LoraLinear]:
    return [module for chunk in chunks for module in chunk.modules() if isinstance(module, LoraLinear)]
