"""Describes models, optimizers and learning rates without torch."""
