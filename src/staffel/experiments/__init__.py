"""Makes and reads the short runs of `staffel bench` and `staffel check`."""
