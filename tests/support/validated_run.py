"""Makes runs with a real submission and written validation losses, for tests of comparisons."""

import json
import time
from unittest import mock

from staffel.models.lr_schedule import learning_rate
from staffel.submit.frozen_code import FrozenCode


class ValidatedRun:
    """A run of the lab's spec, with the datasets `code` and `prose`, 10 steps and 768 tokens a step."""

    def __init__(self, lab, path, *overrides):
        self.lab, self.path, self.attempt = lab, path, 0
        self._freeze(lab.spec, f"name={path.name}", f"run_dir={path}", *overrides)

    def change(self, *overrides):
        """Stop the run, and submit it with other keys."""
        self.end("stopped")
        self._freeze(self.path, *overrides, accept_changes=True)
        return self

    def _freeze(self, target, *overrides, **consent):
        # Copying Staffel's code would take most of the time.
        with mock.patch.object(FrozenCode, "freeze"):
            self.submission = self.lab.freeze(target, *overrides, **consent)
        self.run, self.spec = self.submission.run, self.submission.spec()

    def train(self, losses, after=0, until=None):
        """Write an attempt from step `after`. `losses` has a loss by step: one for all datasets, or one for each."""
        self.attempt += 1
        self.record("attempt", attempt=self.attempt, job_id=None)
        began = {"step": after, "kernels": "torch", "device": "cpu", "read_bytes": 0, "seconds": 0.0}
        self.record("resumed" if after else "initialised", attempt=self.attempt, **began)
        names = [dataset.name for dataset in self.spec.data.sets + self.spec.validation.sets]
        with self.run.metrics.path.open("a") as file:
            for step in range(after + 1, (until or max(losses)) + 1):
                line = {"step": step, "attempt": self.attempt, "loss": 3.0, "time": time.time(), "step_seconds": 1.0}
                line |= {"tokens": step * self.spec.tokens_per_step, "lr": learning_rate(self.spec.optim, step)}
                if step in losses:
                    each = losses[step] if isinstance(losses[step], dict) else dict.fromkeys(names, losses[step])
                    first = next(iter(each.values()))
                    line |= {"loss": first, "validation_loss": first, "validation_losses": each}
                file.write(json.dumps(line) + "\n")
        return self

    def finish(self, losses, after=0):
        self.train(losses, after)
        self.record("finished", attempt=self.attempt, step=max(losses))
        return self.end()

    def end(self, state="finished", cause=None):
        self.record("ended", state=state, cause=cause, detail="")
        return self

    def record(self, event, **fields):
        self.run.events.append({"time": time.time(), "event": event, "submission": self.submission.number, **fields})
