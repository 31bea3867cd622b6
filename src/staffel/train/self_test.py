"""What `staffel check` does after its short training: the same steps again, from checkpoints and on other kernels."""

import dataclasses

from staffel.data.corpus.datasets import blend_schedule, open_datasets
from staffel.run.checkpoints import committed
from staffel.run.directory import Attempt
from staffel.run.heartbeat import Heartbeat
from staffel.train.batches import Batches
from staffel.train.checkpoint.init_from import draw_weights
from staffel.train.checkpoint.restore import restore
from staffel.train.model.config import choose_kernels
from staffel.train.progress import Progress
from staffel.train.rank import leave, meet
from staffel.train.trainer import Trainer


def replay(attempt: Attempt, beacon: Heartbeat) -> None:
    """The later checkpoint first, so that the trainer never holds the state that it is about to load."""
    spec = attempt.submission.spec()
    world = meet(spec, beacon)
    beacon.enter("load")
    earlier = [each for each in committed.resumable(attempt.run) if each.step < spec.train.steps]
    trainer = Trainer(spec, choose_kernels(spec), world.device)
    if spec.lora.rank:
        draw_weights(trainer)
    for checkpoint in earlier:
        beacon.enter("load")
        restore(trainer, checkpoint)
        steps = _steps(attempt, beacon, trainer, Progress.at(checkpoint.manifest), spec.checkpoint.every_steps)
        if world.leads:
            attempt.record("replayed", steps=steps)
    leave(world, beacon)


def compare_kernels(attempt: Attempt, beacon: Heartbeat) -> None:
    spec = attempt.submission.spec()
    if spec.train.precision == "fp8":
        spec = dataclasses.replace(spec, train=dataclasses.replace(spec.train, precision="bf16"))
    world = meet(spec, beacon)
    beacon.enter("load")
    trainer = Trainer(spec, "torch", world.device)
    draw_weights(trainer)
    steps = _steps(attempt, beacon, trainer, Progress(), spec.train.steps)
    if world.leads:
        attempt.record("torch_kernels", steps=steps)
    leave(world, beacon)


def _steps(attempt: Attempt, beacon: Heartbeat, trainer: Trainer, progress: Progress, count: int) -> list[dict]:
    sets = open_datasets(attempt.submission)
    progress, found = progress.following(blend_schedule(trainer.spec, sets)), []
    batches = Batches(trainer.spec, sets, progress.position)
    for _ in range(count):
        beacon.enter("first step")
        batch = batches.training(progress.next_batch(trainer.spec).start, progress.tokens)
        result = trainer.step(progress.step + 1, batch)
        progress = progress.after_step(trainer.spec, result.loss, result.grad_norm)
        found.append({"step": progress.step, "loss": result.loss, "grad_norm": result.grad_norm})
    return found
