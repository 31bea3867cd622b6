"""Builds AdamW: Transformer Engine's FusedAdam if the run uses its kernels, or else torch's fused update."""

import torch

from staffel.spec.schema.trainer import Spec
from staffel.train.optimizers.base import Group, SliceOptimizer
from staffel.train.patches import pytorch


def build(groups: list[Group], spec: Spec, engine_optimizer: torch.optim.Optimizer | None) -> torch.optim.Optimizer:
    for group in groups:
        group.update(betas=tuple(spec.optim.betas), eps=spec.optim.eps)
    if engine_optimizer is None:
        return TorchAdamW(groups)
    engine_optimizer.param_groups = groups
    return engine_optimizer


class TorchAdamW(SliceOptimizer):
    def update(self, group: Group) -> None:
        params = group["params"]
        step = torch.full((), group["step"], dtype=torch.float32, device=params[0].device)
        pytorch.fused_adamw_(
            params,
            [param.grad for param in params],
            [self.state[param]["exp_avg"] for param in params],
            [self.state[param]["exp_avg_sq"] for param in params],
            [],
            [step] * len(params),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
