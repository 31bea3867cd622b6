"""A resizable stand-in for a trainer, which sleeps: a step takes `--work` seconds divided by the number of ranks."""

import argparse
import os
import signal
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--work", type=float)
parser.add_argument("--start", type=float, default=0.0)
parser.add_argument("--save", type=float, default=0.0)
options = parser.parse_args()
is_first_rank, checkpoint, asked = os.environ["RANK"] == "0", Path("checkpoint"), []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))

step = int(checkpoint.read_text()) if checkpoint.exists() else 0
time.sleep(options.start)
while step < options.steps and not asked:
    time.sleep(options.work / int(os.environ["WORLD_SIZE"]))
    step += 1
    if is_first_rank:
        print(f"step {step} loss {1 / step}", flush=True)
time.sleep(options.save)
if is_first_rank:
    checkpoint.write_text(str(step))
    print(f"saved {step}", flush=True)
