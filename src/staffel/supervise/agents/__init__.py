"""One agent on each node, and the supervisor's connections to them."""
