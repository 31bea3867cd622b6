"""Measures and traces the training."""
