"""The commands that run experiments and judge their results."""
