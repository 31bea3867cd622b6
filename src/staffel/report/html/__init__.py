"""Renders the HTML page of `staffel report`."""
