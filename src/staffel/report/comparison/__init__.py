"""Ranks runs on common ground: the same validation data, the same weights for it, and the same token count."""
