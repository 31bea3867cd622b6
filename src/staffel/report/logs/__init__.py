"""Reads a run's logs for `staffel logs`."""
