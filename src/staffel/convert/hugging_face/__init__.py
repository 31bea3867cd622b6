"""Reads and writes Hugging Face models."""
