"""Runs lm-evaluation-harness on an export of a checkpoint. Only this package imports it."""
