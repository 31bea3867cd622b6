"""Starts the ranks once, and watches them until they end."""
