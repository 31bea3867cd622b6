"""Sweeps: many ordinary runs of one spec, checked together and started under a cap."""
