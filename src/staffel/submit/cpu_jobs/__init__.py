"""Makes token files for `tokenize` and `shuffle`, on this machine or in CPU jobs."""
