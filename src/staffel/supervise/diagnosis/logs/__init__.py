"""Finds out why a job failed from the text of its logs alone."""
