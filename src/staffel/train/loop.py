"""The training loop."""

import dataclasses
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from staffel.data.corpus.datasets import Dataset, blend_schedule
from staffel.data.corpus.sample_order import blend_at
from staffel.errors import NumericsError
from staffel.run.checkpoints import rollbacks
from staffel.run.directory import Attempt
from staffel.run.heartbeat import Heartbeat
from staffel.spec import batch_ramp
from staffel.train.batches import Batch, Batches
from staffel.train.checkpoint.saver import Saver
from staffel.train.progress import Progress
from staffel.train.run_files import RunFiles
from staffel.train.startup.process_setup import collect_in_step
from staffel.train.step_flags import Cues
from staffel.train.telemetry.meters import Meters
from staffel.train.telemetry.profiling import Profiler
from staffel.train.telemetry.spikes import spike
from staffel.train.telemetry.stragglers import Stragglers
from staffel.train.trainer import StepResult, Trainer
from staffel.train.world import World

# The steps and saves before a deadline may take this many times as long as those that were measured.
_SAFETY = 2
# After a failure, rank 0 waits this long for the metrics of the last steps to be written.
_LAST_WRITES_SECONDS = 10


class Loop:
    def __init__(
        self,
        attempt: Attempt,
        world: World,
        beacon: Heartbeat,
        trainer: Trainer,
        saver: Saver,
        files: RunFiles | None,
        sets: Sequence[Dataset],
    ) -> None:
        """`files` is None on every rank but 0."""
        self._attempt, self._world, self._beacon, self._files = attempt, world, beacon, files
        self._trainer, self._saver, self._sets, self._spec = trainer, saver, sets, trainer.spec
        self._stragglers = Stragglers(attempt, trainer.spec, world, files)
        self._meters = Meters(attempt.submission, world, trainer.clock)
        self._profiler = Profiler(attempt, trainer.spec, world, beacon, trainer.clock)
        self._blends = blend_schedule(trainer.spec, sets)
        self._saves = not attempt.submission.is_bench
        self._is_trial = attempt.submission.is_bench or attempt.submission.is_check

    def run(self, progress: Progress) -> None:
        """Train to the end, a stop, the deadline or a rollback, and record which it was."""
        try:
            self._train(progress)
        except Exception:
            if self._files:
                with suppress(Exception):
                    self._files.wait(_LAST_WRITES_SECONDS)
            raise

    def _train(self, progress: Progress) -> None:
        spec, first_step, progress = self._spec, progress.step, progress.following(self._blends)
        batches = Batches(spec, self._sets, progress.position)
        cues = Cues()
        while progress.step < spec.train.steps and not cues.ending:
            # A traced step may be as slow as the first, and says as little about the next.
            is_traced = self._profiler.traces(progress.step + 1)
            is_first = progress.step == first_step
            self._beacon.enter("first step" if is_first else "traced step" if is_traced else "step", progress.step)
            self._profiler.before(progress.step + 1)
            started, size = time.monotonic(), len(progress.next_batch(spec))
            if (result := self._step_or_roll_back(progress, batches)) is None:
                return self._profiler.finish()
            progress = progress.after_step(spec, result.loss, result.grad_norm)
            costs = self._meters.end_step(size * spec.model.seq) | ({"profiled": True} if is_traced else {})
            next_seconds = self._foresee(progress, size, time.monotonic() - started)
            self._record(progress, result, size, costs, self._validate_if_due(progress, batches, size))
            if not self._is_trial:
                progress.require_training(spec, result.grad_norm)
            cues = self._agree(progress, next_seconds)
            # With little time left, the checkpoint comes before the trace.
            if not (cues.is_late or cues.by_signal):
                self._profiler.after(progress.step)
            collect_in_step()
            if not cues.is_writing:
                self._saver.finish()
            if cues.save:
                self._saver.start(progress)
        ending = "finished" if progress.step >= spec.train.steps else cues.ending or "paused"
        if self._saves:
            self._saver.leave(progress)
        self._profiler.finish()
        if self._files:
            self._files.wait()
            self._attempt.record(ending, step=progress.step, by_signal=cues.by_signal)

    def _step_or_roll_back(self, progress: Progress, batches: Batches) -> StepResult | None:
        """Every rank has the same loss and norm, so all decide alike."""
        spec, step, samples = self._spec, progress.step + 1, progress.next_batch(self._spec)
        self._meters.start_step()
        batch = batches.training(samples.start, progress.tokens)
        self._meters.got_data()
        try:
            with self._trainer.clock.marker(f"step {step}"):
                result = self._trainer.step(step, batch)
            losses = progress.comparable_losses(spec) if spec.spikes.rollback else ()
            reason = spike(result.loss, losses, spec.spikes.factor)
        except NumericsError:
            if not spec.spikes.rollback:
                raise
            reason = "The loss or the gradient is not finite."
        if reason is None:
            return result
        if self._files:
            self._files.wait()
            self._attempt.check_lease()
            first = samples.stop - batch_ramp.samples_in_last_steps(spec, progress.tokens, spec.spikes.skip_steps)
            rollbacks.record(self._attempt, step, f"Step {step}: {reason}", first, samples.stop)
        return None

    def _foresee(self, progress: Progress, last_size: int, last_seconds: float) -> float:
        """How long the next step may take. If its batch is larger, the watchdog hears of it."""
        growth = len(progress.next_batch(self._spec)) / last_size
        if growth > 1:
            self._beacon.expect_step(growth * last_seconds)
        return self._beacon.longest_step_seconds or last_seconds

    def _agree(self, progress: Progress, step_seconds: float) -> Cues:
        is_typical = not self._profiler.traces(progress.step)
        if is_typical:
            self._stragglers.add(self._trainer.clock.last_forward_seconds())
        own = dataclasses.replace(
            self._cues_of_rank_0(self._files, progress, step_seconds) if self._files else Cues(),
            by_signal=self._beacon.got_sigterm,
            is_writing=self._saver.is_writing(),
            compares_speeds=is_typical and self._stragglers.is_due(),
        )
        cues = Cues(*self._world.anyone(*vars(own).values()))
        if cues.compares_speeds:
            self._stragglers.compare()
        return cues

    def _cues_of_rank_0(self, files: RunFiles, progress: Progress, step_seconds: float) -> Cues:
        told = files.instructions()
        needed_seconds = _SAFETY * self._seconds_for_next_step(progress, step_seconds)
        return Cues(
            stop=told.stop,
            yields=told.yields,
            is_late=time.time() + needed_seconds >= told.deadline_epoch_seconds,
            save=self._saver.is_wanted(progress.step) or self._is_save_due(progress.step),
        )

    def _seconds_for_next_step(self, progress: Progress, step_seconds: float) -> float:
        """How long one more step would take, with its validation and the saves before the ranks could leave."""
        spec, step = self._spec, progress.step + 1
        samples = len(self._sets) * spec.validation.batches * spec.train.global_batch
        # A validation batch has no backward pass, so it takes less than half a step.
        batches = samples / len(progress.next_batch(spec)) if self._validation_due(step) else 0
        saves_seconds = self._saver.seconds_to_leave(is_save_due=self._is_save_due(step - 1) or self._is_save_due(step))
        return step_seconds * (1 + batches / 2) + (saves_seconds if self._saves else 0)

    def _is_save_due(self, step: int) -> bool:
        checkpoint = self._spec.checkpoint
        return _falls_on(step, checkpoint.keep_every) or _falls_on(step, checkpoint.every_steps)

    def _validation_due(self, step: int) -> bool:
        every = self._spec.validation.every_steps
        return _falls_on(step, every) or (every > 0 and step == self._spec.train.steps)

    def _validate_if_due(self, progress: Progress, batches: Batches, size: int) -> dict[str, Any]:
        """In batches of the last step's size, since the watchdog's patience goes by that."""
        if not self._validation_due(progress.step):
            return {}
        sets = [each for each in self._sets if each.validation(self._spec.model.seq).windows]
        losses = {each.name: self._trainer.evaluate(self._announced(batches.validation(each, size))) for each in sets}
        blend = blend_at(self._blends, progress.position.samples - 1)
        shares = {each.name: blend[each.fingerprint] for each in sets if each.fingerprint in blend}
        shares = shares or dict.fromkeys(losses, 1.0)
        if not shares:
            return {}
        mean = sum(losses[name] * share for name, share in shares.items()) / sum(shares.values())
        return {"validation_loss": mean, "validation_losses": losses}

    def _announced(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._beacon.enter("validation")
            yield batch

    def _record(
        self, progress: Progress, result: StepResult, size: int, costs: dict[str, Any], validation: dict[str, Any]
    ) -> None:
        if not self._files:
            return
        line = {
            "step": progress.step,
            "attempt": self._attempt.number,
            "loss": result.loss,
            **({} if result.z_loss is None else {"z_loss": result.z_loss}),
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "tokens": progress.tokens,
            "global_batch": size,
            **costs,
            "time": round(time.time(), 3),
            **validation,
        }
        self._files.later(partial(_write_step, self._attempt, line))


def _write_step(attempt: Attempt, line: dict[str, Any]) -> None:
    """Append a step's line to the metrics, and say it in the log."""
    attempt.check_lease()
    attempt.run.metrics.append(line)
    step, seconds = line["step"], line["step_seconds"]
    norm = "overflow, update skipped" if line["grad_norm"] is None else f"grad norm {line['grad_norm']:.3f}"
    print(f"step {step}  loss {line['loss']:.4f}  {norm}  lr {line['lr']:.3g}  {seconds:.2f} s")
    for name, loss in line.get("validation_losses", {}).items():
        print(f"step {step}  validation loss {loss:.4f} on {name}")


def _falls_on(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
