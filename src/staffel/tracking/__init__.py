"""Copies a run's metrics to W&B and TensorBoard."""
