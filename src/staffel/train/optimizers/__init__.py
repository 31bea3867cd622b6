"""The update rules, and their place inside megatron's distributed optimizer."""
