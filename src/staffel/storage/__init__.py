"""Copies files to scratch, to the nodes and to the archive, and checks them."""
