"""Reads Megatron-LM's checkpoints."""
