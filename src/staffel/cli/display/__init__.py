"""Formats and prints the commands' output."""
