"""Faults to plant in a forked rank. Each is passed as `partial(fault, ...)`."""

import dataclasses
import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np


def before_step(step, action):
    from staffel.train.trainer import Trainer

    original = Trainer.step

    def hooked(trainer, number, batch):
        if number == step:
            action(trainer)
        return original(trainer, number, batch)

    Trainer.step = hooked


def kill_after_commit(step):
    """SIGKILL, as soon as the checkpoint of `step` is committed."""
    from staffel.train.checkpoint.saver import Saver

    original = Saver._commit

    def hooked(saver, save, *rest):
        original(saver, save, *rest)
        if save.manifest.step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    Saver._commit = hooked


def kill_before_commit(step):
    from staffel.run.checkpoints import committed

    original = committed.commit
    committed.commit = lambda attempt, manifest: (
        os.kill(os.getpid(), signal.SIGKILL) if manifest.step == step else original(attempt, manifest)
    )


def instruct_during(step, write):
    """Have `write(run_dir)` leave an instruction in this step, which lasts until rank 0's thread has read it."""
    from staffel.train.step_flags import FlagVote

    original = FlagVote.agree

    def hooked(vote, progress, *rest, **options):
        if progress.step == step and vote._rank.leader_io:
            write(vote._rank.attempt.run.path)
            vote._rank.leader_io.wait()
        return original(vote, progress, *rest, **options)

    FlagVote.agree = hooked


def stop_during(step):
    instruct_during(step, lambda run_dir: (run_dir / "stop").touch())


def poison_weights(step):
    before_step(step, lambda trainer: next(trainer.chunks[0].parameters()).data.fill_(float("nan")))


def lose_lease_while_saving(step):
    from staffel.run.checkpoints import committed

    original = committed.commit

    def hooked(attempt, manifest):
        if manifest.step == step:
            attempt.run.begin_attempt(attempt.submission)
        original(attempt, manifest)

    committed.commit = hooked


def failing_writes(step, times):
    """The disk is full for the first `times` tries at a rank's file of this step."""
    from staffel.train.checkpoint import writer

    writer.RETRY_PAUSES_SECONDS = (0.01, 0.01)
    failures = iter(range(times))

    def opened(path, *arguments, original=Path.open, **options):
        is_hit = f"step_{step:07}" in str(path) and path.suffix == ".distcp"
        return original(
            Path("/dev/full") if is_hit and next(failures, None) is not None else path, *arguments, **options
        )

    Path.open = opened


def slow_writes(seconds):
    from staffel.train.checkpoint.writer import CheckpointWriter

    CheckpointWriter._write_files = _delayed(CheckpointWriter._write_files, seconds)


def record_samples(path):
    """Append every training sample that this rank steps on to `path`."""
    from staffel.train.trainer import Trainer

    original = Trainer.step

    def hooked(trainer, number, batch):
        with Path(path).open("ab") as file:
            np.concatenate([batch.tokens, batch.labels[:, -1:]], axis=1).tofile(file)
        return original(trainer, number, batch)

    Trainer.step = hooked


def pause_during(step, seconds):
    before_step(step, lambda _: time.sleep(seconds))


def reverse(path):
    path.write_bytes(path.read_bytes()[::-1])


def only(fault, *arguments, rank=None, attempt=1):
    """Plant `fault` in one attempt, and perhaps in one rank."""
    if int(os.environ["STAFFEL_ATTEMPT"]) == attempt and rank in (None, int(os.environ["RANK"])):
        fault(*arguments)


def raise_during(step, error):
    def action(_):
        raise error

    before_step(step, action)


def term_during(step):
    before_step(step, lambda _: os.kill(os.getpid(), signal.SIGTERM))


def deadline_after(step):
    from staffel.system.atomic import write_json

    instruct_during(step, lambda run_dir: write_json(run_dir / "attempts/1/deadline.json", time.time()))


def hang_in_teardown():
    import torch.distributed

    torch.distributed.destroy_process_group = lambda: time.sleep(600)


def slow_forward_passes(seconds):
    from staffel.train import trainer
    from staffel.train.telemetry import stragglers

    stragglers._WINDOW_SECONDS = 0
    original, is_slow = trainer._forward, os.environ["RANK"] == "1"
    trainer._forward = lambda *arguments: time.sleep(seconds * is_slow) or original(*arguments)


def slow_matrix_products():
    from staffel.train.startup import device_checks

    original = device_checks.product_seconds
    device_checks.product_seconds = lambda matrix: 50 * original(matrix)


def wrong_matrix_products():
    import torch

    torch.Tensor.__matmul__ = lambda left, right: torch.matmul(left, right) + torch.eye(len(left))


def wrong_sums():
    import torch.distributed

    original = torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda tensor, *rest, **options: original(
        tensor.add_(len(tensor) > 99), *rest, **options
    )


def bad_batch(first_sample, weight):
    """The batch that starts at this sample has its losses multiplied, whichever step meets it."""
    from staffel.train.batches import BatchReader

    original = BatchReader._read_training

    def hooked(batches, samples):
        batch = original(batches, samples)
        return dataclasses.replace(batch, weights=batch.weights * weight) if samples.start == first_sample else batch

    BatchReader._read_training = hooked


def watch_weights(path):
    """Write whether the weights and moments are finite when a step has raised."""
    from staffel.train.trainer import Trainer

    original = Trainer.step

    def hooked(trainer, number, batch):
        try:
            return original(trainer, number, batch)
        except Exception:
            (optimizer,) = trainer.distributed_optimizers
            moments = [each for state in optimizer.optimizer.state.values() for each in state.values()]
            tensors = [*trainer.chunks[0].parameters(), *optimizer.get_parameters(), *moments]
            Path(path).write_text(str(all(each.isfinite().all() for each in tensors)))
            raise

    Trainer.step = hooked


def several(*faults):
    for fault in faults:
        fault()


def forget_moments(step):
    from staffel.train.checkpoint import state

    def load(trainer, saved, original=state.load):
        original(trainer, saved)
        if saved.checkpoint.directory.name == f"step_{step:07}":
            for moments in trainer.distributed_optimizers[0].optimizer.state.values():
                moments["exp_avg"].zero_()

    state.load = load


def pad_buckets_as_on_gpus():
    from staffel.train.model import config

    config.pads_for_nccl = lambda spec: True


def stall_metrics(from_step, until_step):
    """The file system takes no line of metrics from the one step on, until the ranks have begun the other."""
    import threading

    from staffel.train import loop

    original, is_back = loop._write_step, threading.Event()

    def write_step(attempt, line):
        assert line["step"] < from_step or is_back.wait(20), "The training has waited for the file system."
        original(attempt, line)

    loop._write_step = write_step
    before_step(until_step, lambda _: is_back.set())


def scale_compared_losses(factor):
    from staffel.train.trainer import Trainer

    def scaled(*arguments, original=Trainer._reduce):
        losses, *others = original(*arguments)
        return [factor * loss for loss in losses], *others

    if os.environ["STAFFEL_TASK"] == "compare_kernels":
        Trainer._reduce = scaled


def expect_fast_network():
    from staffel.train.startup import device_checks

    device_checks.needs_fast_network = lambda spec: True


def always_time_to_save():
    from staffel.train.checkpoint import saver

    saver.automatic_interval_seconds = lambda *_: 0


def slow_parts(data_seconds, forward_seconds, optimizer_seconds):
    from staffel.train import batches, trainer

    for owner, name, seconds in (
        (batches.BatchReader, "training", data_seconds),
        (trainer, "_forward", forward_seconds),
        (trainer.Trainer, "_update", optimizer_seconds),
    ):
        setattr(owner, name, _delayed(getattr(owner, name), seconds))


def slow_profiler(seconds):
    """In the traced steps, and in writing their trace."""
    import torch

    from staffel.train import trainer
    from staffel.train.telemetry import stragglers

    def forward(*arguments):
        time.sleep(seconds / 2 * torch.autograd._profiler_enabled())
        return original(*arguments)

    original, trainer._forward = trainer._forward, forward
    stragglers._WINDOW_SECONDS, stragglers._WINDOWS_IN_A_ROW, stragglers._SLOWDOWN = 0, 2, {False: 20}
    torch.profiler.profile.export_chrome_trace = _delayed(torch.profiler.profile.export_chrome_trace, seconds)


def pretend_meters(broken_step):
    """Rank R uses R + 1 joules a step, and has held R + 1 GiB. Rank 1's counter fails once."""
    from staffel.train.telemetry import meters

    share, readings = int(os.environ["RANK"]) + 1, itertools.count()

    def joules():
        if (reading := next(readings)) == broken_step and share == 2:
            raise OSError("planted")
        return 1000.0 + share * reading

    meters._energy_counter = lambda _: joules
    meters._peak_bytes = lambda _: share * 2**30


def run_out_of_gpu_memory(step):
    """A CPU has no allocator to ask, so the snapshot's content is planted too."""
    import torch

    torch.cuda.memory._snapshot = lambda *_, **__: {"segments": [], "device_traces": [[]]}
    raise_during(step, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."))


def _delayed(work, seconds):
    return lambda *arguments: time.sleep(seconds) or work(*arguments)
