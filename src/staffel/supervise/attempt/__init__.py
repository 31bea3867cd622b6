"""Runs one attempt: checks the nodes, stages the data, starts the ranks, and watches them until they end."""
