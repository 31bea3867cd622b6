"""Reads a run directory, and tells the user about the run: its status, health, logs, failure and HTML report."""
