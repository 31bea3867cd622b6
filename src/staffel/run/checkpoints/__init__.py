"""Commits, lists and prunes a run's checkpoints."""
