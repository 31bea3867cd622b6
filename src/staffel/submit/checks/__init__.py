"""Checks, before a job is queued, that the cluster has what any job needs."""
