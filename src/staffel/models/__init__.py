"""Describes models and optimizers with the standard library alone, for the plan, the trainer and the converters."""
