"""Lets the runs of a sweep that begin with the same steps train those steps once."""
