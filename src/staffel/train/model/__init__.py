"""Builds this rank's part of the model."""
