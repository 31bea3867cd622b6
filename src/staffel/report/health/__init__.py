"""Finds the problems that `staffel status --check` reports."""
