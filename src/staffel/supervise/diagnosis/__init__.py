"""Finds why the ranks failed, from their reports and their logs."""
