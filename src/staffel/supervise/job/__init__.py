"""Runs one Slurm job of a run's job chain."""
