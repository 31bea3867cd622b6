"""Runs things on a cluster: the scheduler, the job script, containers, pinning and the ranks' environment."""
