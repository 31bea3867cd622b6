"""Token files and the order of samples; tokenising; copies to scratch, to the nodes and to the archive."""
