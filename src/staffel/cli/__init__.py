"""The commands: parse, call, print."""

import atexit
import gc

# A command makes most of its objects as it imports, and keeps them. Collecting there takes a sixth of its time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
