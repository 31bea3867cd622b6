"""Checks what any job needs of the cluster before it queues."""
