"""Writes torch's record of this rank's recent collectives when the node's agent asks, even if the rank is stuck."""

import os
import pickle
import threading
from collections.abc import Callable

from staffel.run.heartbeat import HeartbeatFiles
from staffel.train.patches import pytorch


def serve(files: HeartbeatFiles, *, on_gpu: bool) -> None:
    """Start a thread that writes the record each time the agent opens this rank's named pipe."""
    if not on_gpu:
        # torch 2.10 records no collectives unless this is set. On GPUs, the job script turns the recording on.
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    if dump := pytorch.flight_record_dumper(on_gpu=on_gpu):
        os.mkfifo(files.path("bell"))
        threading.Thread(target=_dump_on_request, args=(files, dump), name="flight record", daemon=True).start()


def _dump_on_request(files: HeartbeatFiles, dump: Callable[..., bytes]) -> None:
    while True:
        files.path("bell").read_bytes()
        record = dump(includeStackTraces=False)
        files.path("flight").write_bytes(record)
        entries = pickle.loads(record).get("entries", [])
        unfinished = [entry for entry in entries if not entry["retired"] and entry["state"] != "completed"]
        first = next((entry for entry in unfinished if entry["state"] == "started"), next(iter(unfinished), None))
        files.path("pending").write_text(f"{first['profiling_name']} ({first['state']})\n" if first else "\n")
