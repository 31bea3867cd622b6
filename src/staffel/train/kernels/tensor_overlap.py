"""Sets up Transformer Engine's user buffers, which overlap tensor-parallel messages with the matrix products."""

import os

from megatron.core.transformer import TransformerConfig

from staffel.errors import InputError
from staffel.spec.schema.trainer import Spec

_LONGEST_WAIT_SECONDS = 7 * 86400
_MXFP8_ROWS = 128  # The buffers take MXFP8's scales only in whole tiles of this many rows.


def is_enabled(spec: Spec) -> bool:
    """Whether to overlap tensor-parallel communication. If the spec does not say, only where the GPUs can multicast."""
    if spec.parallel.tensor_overlap is False or spec.tensor_overlap_obstacle:
        return False
    if not _can_carry(spec):
        if spec.parallel.tensor_overlap:
            raise InputError(
                f"parallel.tensor_overlap cannot carry this run's {spec.megatron['fp8_recipe']} fp8. Leave it unset."
            )
        return False
    import transformer_engine.pytorch.cpp_extensions as extensions
    from transformer_engine.pytorch.module import base

    # ROCm's builds lack `ubuf_built_with_mpi`, and those before 2.7 lack `UserBufferQuantizationMode`.
    is_supported = hasattr(extensions, "ubuf_built_with_mpi") and hasattr(base, "UserBufferQuantizationMode")
    is_supported = is_supported and not extensions.ubuf_built_with_mpi()
    has_multicast = is_supported and extensions.device_supports_multicast()
    if spec.parallel.tensor_overlap is None:
        return has_multicast
    if not is_supported:
        raise InputError("parallel.tensor_overlap needs Transformer Engine 2.7 or later for CUDA, built without MPI.")
    if not has_multicast:
        # Without an NVSwitch, the buffers go through CUDA's IPC.
        os.environ["UB_SKIPMC"] = "1"
    return True


def _can_carry(spec: Spec) -> bool:
    """Whether the buffers can carry this run's fp8 recipe, if it has one."""
    recipe = spec.megatron.get("fp8_recipe") if spec.train.precision == "fp8" else None
    if recipe == "mxfp8":
        return _micro_batch_tokens(spec) // spec.parallel.tensor % _MXFP8_ROWS == 0
    return recipe != "blockwise"


def _micro_batch_tokens(spec: Spec) -> int:
    return spec.train.micro_batch * spec.model.seq // spec.parallel.context


def create_buffers(spec: Spec, config: TransformerConfig) -> None:
    """Allocate the user buffers. Collective. A process may call this only once."""
    from transformer_engine.pytorch.module import base

    # After this timeout, 110 seconds by default, the overlap kernels silently go on with the buffer's old content.
    os.environ["UB_TIMEOUT"] = str(_LONGEST_WAIT_SECONDS)
    modes = base.UserBufferQuantizationMode
    has_16_bit_layers = not config.fp8 or config.first_last_layers_bf16
    base.initialize_ub(
        shape=[_micro_batch_tokens(spec), spec.model.hidden],
        tp_size=spec.parallel.tensor,
        quantization_modes=[modes.FP8] * bool(config.fp8) + [modes.NONE] * has_16_bit_layers,
        ub_cfgs={},
        bootstrap_backend=config.tp_comm_bootstrap_backend,
    )
