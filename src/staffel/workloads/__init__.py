"""What the launcher starts on each rank, and what it knows about that program."""
