"""Builds the ranks' Apptainer image, and runs commands in it."""
