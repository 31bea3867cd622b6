"""Checks that the data, the spec and the weights mean the same by each token id."""
