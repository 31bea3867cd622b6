"""The optimizers that `optim.name` can choose, as the plan and the checkpoints see them."""
