"""Holds all that runs inside a job, around the ranks. It needs only the standard library."""
