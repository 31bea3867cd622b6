"""Runs one training step, or one validation pass, on this rank's part of the model."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from staffel.data.corpus.sample_order import derive_seed
from staffel.errors import NumericsError
from staffel.models.lr_schedule import learning_rate
from staffel.spec.schema.trainer import Spec
from staffel.train.batches import Batch, MicroBatch
from staffel.train.kernels import gradients
from staffel.train.model.config import transformer_config
from staffel.train.model.gpt import build_chunks
from staffel.train.model.shards import replica_group
from staffel.train.optimizers.distributed import build_optimizer
from staffel.train.telemetry.stopwatch import StepClock

# The smallest divisor of a loss, so that a batch whose loss weights are all 0 has loss 0 and no gradient.
_NO_WEIGHT = 1e-9


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float | None  # None where fp16 overflowed and the update was skipped.
    lr: float
    z_loss: float | None = None  # `loss` is the cross-entropy alone, and the z-loss comes on top of it.


@dataclass(frozen=True)
class _Sums:
    """Holds this rank's sums over one batch. On any pipeline stage but the last, the tensors are 0."""

    losses: list[Tensor]  # The weighted cross-entropy, and any z-loss.
    count: int | Tensor  # The sum of the loss weights. An int is already the sum over all ranks.


class Trainer:
    """Holds this rank's model chunks and optimizer, and runs training steps and validation on them."""

    def __init__(self, spec: Spec, kernels: str, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self.clock = StepClock(device)
        self.config = transformer_config(spec, kernels)
        self.chunks = build_chunks(spec, self.config)
        self.optimizer = build_optimizer(spec, self.chunks, kernels)
        # There is an optimizer for each group of ranks that shards weights. All of them have the same loss scale.
        self.distributed_optimizers = self.optimizer.chained_optimizers
        self.grad_scaler = self.distributed_optimizers[0].grad_scaler
        self._connect_schedule()

    def step(self, step: int, batch: Batch) -> StepResult:
        """Run the forward and backward passes and the update. Raise NumericsError before a non-finite update."""
        lr = learning_rate(self.spec.optim, step)
        for group in self.optimizer.param_groups:
            group.update(lr=lr, weight_decay=self.spec.optim.weight_decay * group["wd_mult"])
        self._seed_dropout(step)
        self.clock.reset()
        self._start_gathering_weights()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        sums = self.clock.timing("schedule", self._run_schedule)(batch, forward_only=False)
        return self.clock.timing("optimizer", self._optimizer_step)(step, sums, lr)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        """Return the mean cross-entropy over the batches of all ranks."""
        self.gather_weights()
        self._set_training(False)
        sums = [self._run_schedule(batch, forward_only=True) for batch in batches]
        self._set_training(True)
        (loss, *_), _ = self._means_and_norm(sums)
        return loss

    def gather_weights(self) -> None:
        """All-gather the updated weights right away. With `parallel.overlap`, they would wait for the next pass."""
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=True)

    def _start_gathering_weights(self) -> None:
        """Start the weights' all-gather on a later stage, where megatron would first wait for the activations."""
        chunk = self.chunks[0]
        if chunk.ddp_config.align_param_gather and not self.config.param_sync_func:
            for buckets in reversed(chunk.bucket_groups):
                if not buckets.param_gather_dispatched:
                    buckets.start_param_sync()

    def _optimizer_step(self, step: int, sums: _Sums, lr: float) -> StepResult:
        # This is megatron's `step` in parts, since the whole would apply a NaN gradient before we could check it.
        has_overflowed = self.optimizer.prepare_grads()
        squared_norm = gradients.squared_norm(self.distributed_optimizers, self.device)
        (loss, *z_loss), norm = self._means_and_norm([sums], squared_norm)
        grad_norm = None if has_overflowed else norm
        result = StepResult(loss, grad_norm, lr, *z_loss)
        self._check_finite(step, result)
        if grad_norm is not None:
            self._update(grad_norm)
        return result

    @torch.no_grad()
    def _update(self, grad_norm: float) -> None:
        if self.spec.optim.clip:
            gradients.clip(self.distributed_optimizers, grad_norm, self.spec.optim.clip)
        self.optimizer.step_with_ready_grads()

    def _connect_schedule(self) -> None:
        """Give megatron's pipeline schedule its callbacks for gradients, loss scale and overlap."""

        def of_each_chunk(method: str) -> Any:
            methods = [getattr(chunk, method) for chunk in self.chunks]
            return methods if len(methods) > 1 else methods[0]

        finalize = partial(gradients.finalize, self.distributed_optimizers)
        self.config.finalize_model_grads_func = self.clock.timing("gradients", finalize)
        self.config.grad_scale_func = self.optimizer.scale_loss
        if self.spec.parallel.overlap:
            self.config.no_sync_func = of_each_chunk("no_sync")
            self.config.grad_sync_func = of_each_chunk("start_grad_sync")
        if self.spec.parallel.overlap and len(self.chunks) > 1:
            self.config.param_sync_func = of_each_chunk("start_param_sync")

    def _seed_dropout(self, step: int) -> None:
        """Seed dropout from the step's number, so that a checkpoint needs no random state."""
        stage = parallel_state.get_pipeline_model_parallel_rank()
        seed = derive_seed(self.spec.train.seed, step, stage, parallel_state.get_data_parallel_rank(True))
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

    def _run_schedule(self, batch: Batch, *, forward_only: bool) -> _Sums:
        size, batch = self.spec.train.micro_batch, batch.to(self.device)
        # A packed micro-batch is one long row.
        rows = 1 if batch.documents else size
        is_last = parallel_state.is_pipeline_last_stage()
        count = batch.global_tokens or batch.weights.expand_as(batch.tokens).sum(dtype=torch.float64) * is_last
        scale = self._loss_scale(batch, count) if is_last and not forward_only and isinstance(count, Tensor) else None
        forward = partial(_forward, scale)
        iterators = [batch.micro_batches(size) for _ in self.chunks]
        weighted = get_forward_backward_func()(
            forward_step_func=forward if forward_only else self.clock.timing("forward", forward),
            data_iterator=iterators,
            model=self.chunks,
            num_microbatches=len(batch.tokens) // size,
            seq_length=self.spec.model.seq * size // rows,
            micro_batch_size=rows,
            forward_only=forward_only,
        )
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        parts = range(2 if self.spec.train.z_loss else 1)
        sums = [[(losses[part] * weights).sum().double() for losses, weights in weighted] for part in parts]
        return _Sums([torch.stack([zero, *part_sums]).sum() for part_sums in sums], count)

    def _loss_scale(self, batch: Batch, own_count: Tensor) -> Tensor:
        """Return the factor that turns megatron's mean over all tokens into the weighted mean over all ranks."""
        count, group = own_count.clone(), replica_group()
        dist.all_reduce(count, group=group)
        return (batch.tokens.numel() * group.size() / count.clamp(min=_NO_WEIGHT)).float()

    def _means_and_norm(self, sums: list[_Sums], squared_norm: Tensor | None = None) -> tuple[list[float], float]:
        """Return the mean of each kind of loss and the gradient norm over all ranks, in one collective and one wait."""
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        own_count = sum((batch.count for batch in sums if isinstance(batch.count, Tensor)), zero)
        own_losses = [torch.stack(kind).sum() for kind in zip(*(batch.losses for batch in sums), strict=True)]
        own = torch.stack([zero if squared_norm is None else squared_norm, own_count, *own_losses])
        dist.all_reduce(own)
        total_squared_norm, count, *losses = own.tolist()
        # Each tensor rank has added the same losses and counts.
        copies, known_count = (
            self.spec.parallel.tensor,
            sum(batch.count for batch in sums if isinstance(batch.count, int)),
        )
        return [loss / copies / max(known_count + count / copies, _NO_WEIGHT) for loss in losses], math.sqrt(
            total_squared_norm
        )

    def _check_finite(self, step: int, result: StepResult) -> None:
        scaler = self.grad_scaler
        if result.grad_norm is None and scaler.scale > scaler.min_scale and math.isfinite(result.loss):
            return
        if result.grad_norm is None or not math.isfinite(result.loss + result.grad_norm):
            raise NumericsError(
                f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}. The weights are untouched. "
                "Set spikes.rollback=true to skip its batch, lower optim.lr, or use bf16 in place of fp16."
            )

    def _set_training(self, training: bool) -> None:
        for chunk in self.chunks:
            chunk.train(training)


def _forward(
    scale: Tensor | None, micro_batches: Iterator[MicroBatch], model: Any
) -> tuple[Tensor, Callable[[Tensor], Any]]:
    tokens, labels, weights, documents = next(micro_batches)

    def reduce(losses: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """Sum the weighted losses. The metrics read them later, since a chunked loss fills them in only in backward."""
        count = torch.full((), tokens.numel(), dtype=torch.int, device=losses.device)
        total = (losses * weights).sum()
        return total if scale is None else total * scale, count, (losses.detach(), weights)

    return model(tokens, position_ids=None, attention_mask=None, labels=labels, packed_seq_params=documents), reduce
