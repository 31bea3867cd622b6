"""The commands that make and copy token files."""
