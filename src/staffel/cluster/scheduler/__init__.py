"""Queues jobs, asks about them and starts their ranks, through Slurm or on this machine. Start at `interface`."""
