"""The commands that read or steer a run."""
