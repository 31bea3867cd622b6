"""Reads the two kinds of file in a run directory: JSON files and append-only journals."""
