"""Saves and loads this rank's part of a checkpoint."""
