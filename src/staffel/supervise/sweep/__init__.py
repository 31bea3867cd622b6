"""Starts the runs of a sweep as places under its cap become free, from its jobs and from the login node."""
