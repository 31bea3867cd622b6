"""Lets a job with fewer than `job.nodes` hand over early to a larger one."""
