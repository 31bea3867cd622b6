"""Estimates the memory and the step time of one parallel layout."""
