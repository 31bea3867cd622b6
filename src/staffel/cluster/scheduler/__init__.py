"""Queues jobs and asks about them."""
