"""The commands that prepare a run or a cluster."""
