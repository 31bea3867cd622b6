"""Searches the parallel layouts for those that fit and are fast."""
