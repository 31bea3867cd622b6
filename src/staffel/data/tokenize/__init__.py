"""Turns files of text into token files."""
