"""Turns token files into the samples of a run."""
