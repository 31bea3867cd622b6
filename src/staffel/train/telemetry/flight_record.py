"""Writes torch's record of this rank's recent collectives when the node's agent rings, also while the rank is stuck."""

import os
import pickle
import threading
from collections.abc import Callable

from staffel.run.heartbeat import HeartbeatFiles
from staffel.train.patches import pytorch


def serve(post: HeartbeatFiles, *, on_gpu: bool) -> None:
    if not on_gpu:
        # torch 2.10 keeps none unless it is asked. On GPUs, the job script does that.
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    if dump := pytorch.flight_record_dumper(on_gpu=on_gpu):
        os.mkfifo(post.path("bell"))
        threading.Thread(target=_answer, args=(post, dump), name="flight record", daemon=True).start()


def _answer(post: HeartbeatFiles, dump: Callable[..., bytes]) -> None:
    while True:
        post.path("bell").read_bytes()
        record = dump(includeStackTraces=False)
        post.path("flight").write_bytes(record)
        entries = pickle.loads(record).get("entries", [])
        unfinished = [each for each in entries if not each["retired"] and each["state"] != "completed"]
        first = next((each for each in unfinished if each["state"] == "started"), next(iter(unfinished), None))
        post.path("pending").write_text(f"{first['profiling_name']} ({first['state']})\n" if first else "\n")
