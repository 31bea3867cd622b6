"""What a run keeps for its evaluations: the checkpoints that wait, the fetched tasks, and the requests."""
