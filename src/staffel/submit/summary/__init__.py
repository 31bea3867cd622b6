"""Words what `submit` shows before the job queues."""
