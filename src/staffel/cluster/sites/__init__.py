"""Finds a node's hardware, and pins ranks to it."""
