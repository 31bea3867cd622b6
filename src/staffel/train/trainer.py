"""Runs one training step, or one validation pass, on this rank's part of the model."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from staffel.data.corpus.sample_order import derive_seed
from staffel.errors import NumericsError
from staffel.models.callbacks import callbacks_of
from staffel.models.lr_schedule import learning_rate
from staffel.spec.schema.trainer import Spec
from staffel.train.batches import Batch, MicroBatch
from staffel.train.experts.balancer import Balancer
from staffel.train.kernels import gradients
from staffel.train.model.config import transformer_config
from staffel.train.model.gpt import build_chunks
from staffel.train.model.own_layers import arrange_gradient_sums
from staffel.train.model.shards import replica_group, shards_by_parameter
from staffel.train.objective import Objective
from staffel.train.optimizers.distributed import build_optimizer
from staffel.train.telemetry.stopwatch import StepClock

# The smallest divisor of a loss, so that a batch whose loss weights are all 0 has loss 0 and no gradient.
_NO_WEIGHT = 1e-9


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float | None  # None where fp16 overflowed and the update was skipped.
    lr: float
    # By the names of their metrics. `loss` is the cross-entropy alone, without a plug-in's weights or any term.
    other_losses: dict[str, float] = field(default_factory=dict)
    routing: dict[str, float] = field(default_factory=dict)  # The routers' losses and the experts' load.


@dataclass(frozen=True)
class _Sums:
    """Holds this rank's sums over one batch. On any pipeline stage but the last, the tensors are 0."""

    losses: list[Tensor]  # Each of these is weighted alike.
    count: int | Tensor  # The sum of the loss weights. An int is already the sum over all ranks.

    @classmethod
    def joined(cls, batches: list["_Sums"]) -> "_Sums":
        """Return the sum of several batches' cross-entropies."""
        return cls([torch.stack([sums.losses[0] for sums in batches]).sum()], sum(sums.count for sums in batches))


class Trainer:
    """Holds this rank's model chunks and optimizer, and runs training steps and validation on them."""

    def __init__(self, spec: Spec, kernels: str, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self.clock = StepClock(device)
        self.config = transformer_config(spec, kernels)
        self.objective = Objective(spec)
        self.callbacks = [*self.objective.losses, *(callback(spec) for callback in callbacks_of(spec))]
        self.chunks = build_chunks(spec, self.config, list(self.objective.terms.values()))
        self.balancer = Balancer(spec, self.chunks, device) if spec.model.experts.count else None
        self.shards = shards_by_parameter(self.chunks)
        self._partial_weights = arrange_gradient_sums(self.chunks, self.shards, spec)
        self.optimizer = build_optimizer(spec, self.chunks, self.shards, kernels)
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
        self.objective.step = step
        self.clock.reset()
        self._start_gathering_weights()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        if self.balancer:
            self.balancer.start_step(len(batch.tokens), self.optimizer.get_loss_scale())
        sums = self.clock.timing("schedule", self._run_schedule)(batch, forward_only=False)
        return self.clock.timing("optimizer", self._optimizer_step)(step, sums, lr)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        """Return the mean cross-entropy over the batches of all ranks. The spec's losses have no part in it."""
        self.gather_weights()
        self._set_training(False)
        sums = [self._run_schedule(batch, forward_only=True)[0] for batch in batches]
        self._set_training(True)
        (loss,), _, _ = self._reduce([_Sums.joined(sums)])
        return loss

    def gather_weights(self) -> None:
        """All-gather the updated weights right away. With `parallel.overlap`, they would wait for the next pass."""
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=True)

    def _start_gathering_weights(self) -> None:
        """Start the weights' all-gather on a later stage, where megatron would first wait for the activations."""
        chunk = self.chunks[0]
        if chunk.ddp_config.align_param_gather and not self.config.param_sync_func:
            for buckets in (*reversed(chunk.bucket_groups), *reversed(chunk.expert_parallel_bucket_groups)):
                if not buckets.param_gather_dispatched:
                    buckets.start_param_sync()

    def _optimizer_step(self, step: int, sums: list[_Sums], lr: float) -> StepResult:
        # This is megatron's `step` in parts, since the whole would apply a NaN gradient before we could check it.
        has_overflowed = gradients.unscale(self.optimizer)
        squared_norm = gradients.squared_norm(self.distributed_optimizers, self.device)
        own_routing = self.balancer.sums if self.balancer else None
        (loss, *others), norm, routing_sums = self._reduce(sums, squared_norm, own_routing)
        routing = self.balancer.metrics(routing_sums) if self.balancer else {}
        grad_norm = None if has_overflowed else norm
        names = ["weighted_loss"] * (len(sums) > 1) + list(self.objective.terms)
        result = StepResult(loss, grad_norm, lr, dict(zip(names, others, strict=True)), routing)
        self._check_finite(step, result)
        if grad_norm is not None:
            self._update(grad_norm, routing_sums)
        return result

    @torch.no_grad()
    def _update(self, grad_norm: float, routing_sums: Tensor) -> None:
        if self.spec.optim.clip:
            gradients.clip(self.distributed_optimizers, grad_norm, self.spec.optim.clip)
        self.optimizer.step_with_ready_grads()
        if self.balancer:
            self.balancer.move_bias(routing_sums)

    def _connect_schedule(self) -> None:
        """Give megatron's pipeline schedule its callbacks for gradients, loss scale and overlap."""

        def of_each_chunk(method: str) -> Any:
            methods = [getattr(chunk, method) for chunk in self.chunks]
            return methods if len(methods) > 1 else methods[0]

        finalize = partial(gradients.finalize, self.distributed_optimizers, self._partial_weights)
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

    def _run_schedule(self, batch: Batch, *, forward_only: bool) -> list[_Sums]:
        """Return the sums of the cross-entropy and the terms. If a loss weighs tokens, the plain sum comes first."""
        reweighed = None if forward_only else self.objective.weigh(batch)
        by_micro_batch, count = self._run_passes((reweighed or batch).to(self.device), forward_only=forward_only)
        sums = [self._summed(by_micro_batch, 1 + len(self.objective.terms), count)]
        if reweighed:
            plain = batch.to(self.device)
            weights = (weights for _, _, weights, *_ in plain.micro_batches(self.spec.train.micro_batch))
            pairs = [(losses, own) for (losses, _), own in zip(by_micro_batch, weights, strict=False)]
            sums.insert(0, self._summed(pairs, 1, _weight_count(plain)))
        return sums

    def _run_passes(self, batch: Batch, *, forward_only: bool) -> tuple[list[tuple[Tensor, Tensor]], int | Tensor]:
        """Return each micro-batch's losses and weights, which only the last stage has, and the weights' sum."""
        size = self.spec.train.micro_batch
        # A packed micro-batch is one long row.
        rows = 1 if batch.documents else size
        is_last, count = parallel_state.is_pipeline_last_stage(), _weight_count(batch)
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
        return weighted, count

    def _summed(self, weighted: list[tuple[Tensor, Tensor]], parts: int, count: int | Tensor) -> _Sums:
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        sums = [[(losses[part] * weights).sum().double() for losses, weights in weighted] for part in range(parts)]
        return _Sums([torch.stack([zero, *part_sums]).sum() for part_sums in sums], count)

    def _loss_scale(self, batch: Batch, own_count: Tensor) -> Tensor:
        """Return the factor that turns megatron's mean over all tokens into the weighted mean over all ranks."""
        count, group = own_count.clone(), replica_group()
        dist.all_reduce(count, group=group)
        return (batch.tokens.numel() * group.size() / count.clamp(min=_NO_WEIGHT)).float()

    def _reduce(
        self, sums: list[_Sums], squared_norm: Tensor | None = None, more: Tensor | None = None
    ) -> tuple[list[float], float, Tensor]:
        """Return each loss's mean over all ranks, the gradient norm and the sum of `more`, in one collective."""
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        own = [zero if squared_norm is None else squared_norm]
        for part in sums:
            own += [part.count if isinstance(part.count, Tensor) else zero, *part.losses]
        more = zero.new_empty(0) if more is None else more
        dist.all_reduce(totals := torch.cat([torch.stack(own), more.flatten()]))
        values = iter(totals.tolist())
        norm, means = math.sqrt(next(values)), []
        # Each tensor rank has added the same losses and counts.
        copies = self.spec.parallel.tensor
        for part in sums:
            count = next(values) / copies + (part.count if isinstance(part.count, int) else 0)
            means += [next(values) / copies / max(count, _NO_WEIGHT) for _ in part.losses]
        return means, norm, torch.tensor(list(values), dtype=torch.float64).view(more.shape)

    def _check_finite(self, step: int, result: StepResult) -> None:
        scaler = self.grad_scaler
        if result.grad_norm is None and scaler.scale > scaler.min_scale and math.isfinite(result.loss):
            return
        if result.grad_norm is None or not math.isfinite(result.loss + result.grad_norm):
            norm = math.inf if result.grad_norm is None else result.grad_norm
            raise NumericsError(
                f"Step {step} has loss {result.loss:.4f} and gradient norm {norm:.4g}. The weights are untouched. "
                "Set spikes.rollback=true to skip its batch, lower optim.lr, or use bf16 in place of fp16."
            )

    def _set_training(self, training: bool) -> None:
        for chunk in self.chunks:
            chunk.train(training)


def _weight_count(batch: Batch) -> int | Tensor:
    is_last = parallel_state.is_pipeline_last_stage()
    return batch.global_tokens or batch.weights.expand_as(batch.tokens).sum(dtype=torch.float64) * is_last


def _forward(
    scale: Tensor | None, micro_batches: Iterator[MicroBatch], model: Any
) -> tuple[Tensor, Callable[[Tensor], Any]]:
    tokens, labels, weights, documents, is_padding = next(micro_batches)

    def reduce(losses: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """Sum the weighted losses. The metrics read them later, since a chunked loss fills them in only in backward."""
        count = torch.full((), tokens.numel(), dtype=torch.int, device=losses.device)
        total = (losses * weights).sum()
        return total if scale is None else total * scale, count, (losses.detach(), weights)

    inputs = {"labels": labels, "packed_seq_params": documents, "padding_mask": is_padding}
    return model(tokens, position_ids=None, attention_mask=None, **inputs), reduce
