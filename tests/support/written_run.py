"""Writes a run's metrics and events as the trainer would, for histories that would take long to train."""

import json
import time


class WrittenRun:
    def __init__(self, lab, path, *overrides):
        self.lab, self.submission = lab, lab.freeze(lab.spec, f"run_dir={path}", *overrides)
        self.run, self.path = self.submission.run, path
        self.attempt, self.losses = 0, {}

    def train(self, first, last, *, saves=(), goes_on=False):
        """Write these steps, in a new attempt unless it `goes_on`. Each attempt has other losses, as on GPUs."""
        self.attempt += not goes_on
        self.losses = {step: loss for step, loss in self.losses.items() if step < first}
        with self.run.metrics.path.open("ab+") as file:
            file.write(b"" if goes_on else b"\n")
            for step in range(first, last + 1):
                self.losses[step] = loss = self.attempt + step / 1024
                line = {"step": step, "attempt": self.attempt, "loss": loss, "mfu": None, "time": time.time()}
                line["grad_norm"] = None if step == 3 else 1.0
                if step % 5 == 0:
                    line |= {"validation_loss": loss + 1, "validation_losses": {"code": loss + 2, "de.wiki": loss + 3}}
                file.write(json.dumps(line).encode() + b"\n")
        for step in saves:
            self._record("saved", attempt=self.attempt, step=step)
        return self

    def tear(self):
        """Write half a line of metrics, as a killed rank leaves it."""
        with self.run.metrics.path.open("a") as file:
            file.write(f'{{"step": {max(self.losses) + 1}, "attempt": {self.attempt}, "loss": 9')
        return self

    def end(self, state="finished"):
        if state == "finished":
            self._record("finished", attempt=self.attempt, step=max(self.losses))
        self._record("ended", state=state, cause=None, detail="")
        return self

    def final(self, until=None, every=1, plus=0):
        """Return the steps and losses that count, after all repeats."""
        steps = [step for step in self.losses if step <= (until or step) and step % every == 0]
        return [(step, self.losses[step] + plus) for step in steps]

    def _record(self, event, **fields):
        self.run.events.append({"time": time.time(), "event": event, "submission": self.submission.number, **fields})
