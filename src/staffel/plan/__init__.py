"""Estimates a spec's memory, speed and cost without running it, and searches for good layouts."""
