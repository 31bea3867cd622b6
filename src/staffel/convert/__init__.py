"""Weights to and from other formats. Files are read with numpy alone, so a login node needs no torch for it."""
