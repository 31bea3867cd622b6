"""Runs one agent on each node, and connects the supervisor to the agents."""
