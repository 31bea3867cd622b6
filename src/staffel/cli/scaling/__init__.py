"""The commands that make a ladder and forecast from it."""
