"""Holds every assignment to a library's attributes, and every use of a library's private names."""
