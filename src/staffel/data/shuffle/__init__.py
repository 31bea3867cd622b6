"""Shuffles the documents of token files."""
