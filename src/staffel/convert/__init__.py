"""Converts weights to and from other formats. It reads files with numpy alone, so a login node needs no torch."""
