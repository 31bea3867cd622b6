"""AdamW, the default optimizer. Its two moments have megatron's names."""

from staffel.models.optimizers.base import Optimizer

ADAMW = Optimizer("adamw", ("exp_avg", "exp_avg_sq"), "staffel.train.optimizers.adamw:build")
