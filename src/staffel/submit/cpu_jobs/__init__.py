"""Queues the CPU jobs that tokenize and shuffle."""
