"""Declares every key of a spec, with its type, default, meaning and rule for changes."""
