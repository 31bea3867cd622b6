"""Everything in which the tested releases of megatron-core differ, as far as the trainer meets it.

Both write the same checkpoints, so a run can move between them in either direction.
"""

import logging
import re
import warnings
from types import SimpleNamespace
from typing import Any

import megatron.core
import torch
from megatron.core.fusions import fused_bias_swiglu
from megatron.core.models.common.embeddings import rotary_pos_embedding

from staffel.errors import InputError

TESTED = ("0.16.1", "0.21.0")
# A build from a git checkout adds its commit.
VERSION = megatron.core.__version__.partition("+")[0]
_IS_OLD = TESTED[0] == VERSION
_ADVICE = re.compile("GPTModel IS DEPRECATED|full_param_layout not provided")


def require_tested() -> None:
    """Checkpoints go through megatron's insides, so another release could write wrong ones without an error."""
    if VERSION not in TESTED:
        raise InputError(
            f"The ranks have megatron-core {VERSION}, and Staffel needs {' or '.join(TESTED)}. "
            "`staffel image build IMAGE` adds it beside an image."
        )


def quieten() -> None:
    """0.21's advice to those who program against it would be in every log."""
    warnings.filterwarnings("ignore", message=".* was called without `pg_collection`|MimoModelConfig is experimental")
    for module in ("models.gpt.gpt_model", "distributed.distributed_data_parallel"):
        logging.getLogger(f"megatron.core.{module}").addFilter(lambda record: not _ADVICE.search(record.getMessage()))


def avoid_triton() -> None:
    """On GPUs, 0.21's SwiGLU calls Triton wherever that imports, though it may be unable to compile."""
    fused_bias_swiglu.HAVE_TRITON = False


def cpu_patches(device: torch.device) -> list[tuple[Any, str, Any]]:
    """What `cpu_adapter` has to replace beyond that which both releases need: owner, name and replacement."""
    if _IS_OLD:
        return []
    return [
        (torch.cuda, "current_stream", lambda *_: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        # Its cache of angles spells out a CUDA device.
        (rotary_pos_embedding, "torch", SimpleNamespace(**vars(torch) | {"device": lambda *_: device})),
    ]


def mlp_parts(layer: Any) -> Any:
    """Where a layer's spec names its MLP's classes."""
    mlp = layer.submodules.mlp
    return mlp.submodules if _IS_OLD else mlp.keywords["submodules"]


def gradients_for_norm(optimizer: Any) -> list[torch.Tensor]:
    """This rank's slices of the gradients, without those that another rank counts."""
    return optimizer.get_main_grads_for_grad_norm() if _IS_OLD else optimizer.get_grads_for_grad_norm()
