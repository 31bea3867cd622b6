"""The operations that Staffel computes itself, in place of megatron-core's."""
