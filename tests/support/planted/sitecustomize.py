"""Put on the ranks' PYTHONPATH, this lets files beside the run slow its steps down, crash one, or note its samples."""

import os
import time
from contextlib import suppress
from pathlib import Path

if "STAFFEL_BEACONS" in os.environ:
    from staffel.run.heartbeat import Heartbeat

    def _number(name):
        with suppress(OSError, ValueError):
            return float(Path(os.environ["PLANTED"], name).read_text())

    def _note_samples(rank):
        from staffel.train.trainer import Trainer

        def step(trainer, number, batch, original=Trainer.step):
            rows = [bytes(row).hex() for row in batch.tokens.tolist()]
            Path(os.environ["PLANTED"], f"samples-{number}-{rank}").write_text("\n".join(rows))
            return original(trainer, number, batch)

        Trainer.step = step

    def _add_work():
        """Unlike a pause, this counts towards the step's measured time, and the ranks share it."""
        from staffel.train.trainer import Trainer

        def step(trainer, number, batch, original=Trainer.step):
            time.sleep((_number("work_seconds") or 0) / int(os.environ["WORLD_SIZE"]))
            return original(trainer, number, batch)

        Trainer.step = step

    def _enter(heartbeat, phase, step=None, original=Heartbeat.enter):
        original(heartbeat, phase, step)
        if phase == "first step" and _number("note_samples"):
            _note_samples(heartbeat.files.rank)
        if phase == "first step" and _number("work_seconds"):
            _add_work()
        if step is not None:
            time.sleep(_number("pause_seconds") or 0)
            if step + 1 == _number("crash_in_step") and heartbeat.files.rank == 1:
                raise ZeroDivisionError("planted")

    Heartbeat.enter = _enter
