"""Finds and checks a run's datasets before it queues."""
