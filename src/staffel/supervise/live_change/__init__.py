"""Hands a running job over to a later submission, and takes it back if that fails."""
