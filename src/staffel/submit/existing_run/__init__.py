"""Continues, changes, saves and stops a run that exists."""
