"""Gives a new run the weights that `init_from` names."""
