"""Checks a resolved spec."""
