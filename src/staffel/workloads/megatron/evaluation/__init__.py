"""Prepares evaluations on the login node: fetches their tasks, and starts the harness in the right Python."""
