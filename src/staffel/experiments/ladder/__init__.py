"""Derives a ladder of smaller models from a target, and forecasts the target's loss from theirs."""
