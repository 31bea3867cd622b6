"""Turns YAML files and overrides into one resolved spec."""
