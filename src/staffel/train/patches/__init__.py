"""Every patch of megatron-core and torch."""
