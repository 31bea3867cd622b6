"""Defines the commands, each of which parses its arguments, calls the library and prints the result."""

import atexit
import gc

# Most of a command's objects are made by imports and never freed. Garbage collection there takes a sixth of its time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
