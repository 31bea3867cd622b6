"""A seeded state machine of a run's life: `python -m support.lifecycle DIRECTORY FIRST_SEED COUNT`.

The commands and the supervisor are the real ones, each in a process of its own, and only one of them moves at a time.
Slurm and the ranks are stand-ins. A process pauses before and after each call to Slurm, in each sleep and at each step.
"""
