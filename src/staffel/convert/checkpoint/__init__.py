"""Reads tensors from checkpoint files without torch."""
