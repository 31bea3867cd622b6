"""Takes a rank from the rendezvous through its checks and its checkpoint into the training loop."""

import time
from typing import NamedTuple

import torch

from staffel.data.corpus.datasets import initial_blend, open_datasets
from staffel.run.checkpoints import lora_base, rollbacks
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.checkpoints.manifest import Files
from staffel.run.directory import Attempt
from staffel.run.heartbeat import Heartbeat
from staffel.spec.schema.trainer import Spec
from staffel.train.checkpoint.init_from import describe_base, draw_weights, load_origin
from staffel.train.checkpoint.restore import bytes_read, find_checkpoint, restore
from staffel.train.checkpoint.saver import Saver
from staffel.train.kernels import compiling
from staffel.train.loop import Loop
from staffel.train.model.config import choose_kernels
from staffel.train.patches import megatron_core
from staffel.train.progress import Progress
from staffel.train.run_files import RunFiles
from staffel.train.startup import startup_checks
from staffel.train.startup.device_checks import probe
from staffel.train.telemetry import flight_record
from staffel.train.telemetry.profiling import memory_snapshot
from staffel.train.trainer import Trainer
from staffel.train.world import World, join


class _Start(NamedTuple):
    trainer: Trainer
    progress: Progress
    resumed_step: int | None
    base_files: Files  # With LoRA, those of the frozen weights.


def train(attempt: Attempt, beacon: Heartbeat) -> None:
    spec = attempt.submission.spec()
    sets = open_datasets(attempt.submission)
    world = meet(spec, beacon)
    startup_checks.report_ranks(attempt, world)
    startup_checks.report_versions(attempt, world)
    startup_checks.check_shards(sets, world)
    probe(attempt, spec, world, beacon)
    startup_checks.complete_checksums(attempt, sets, world)
    with memory_snapshot(attempt, spec, world):
        start = _start_or_resume(attempt, spec, world, beacon)
        skips = world.from_leader(rollbacks.skipped_ranges(attempt.run) if world.leads else None)
        files = RunFiles(attempt) if world.leads else None
        saver = Saver(attempt, start.trainer, world, beacon, files, start.resumed_step, start.base_files)
        loop = Loop(attempt, world, beacon, start.trainer, saver, files, sets)
        loop.run(start.progress.reading(initial_blend(sets), skips))
    leave(world, beacon)


def meet(spec: Spec, beacon: Heartbeat) -> World:
    megatron_core.require_tested_release()
    megatron_core.silence_advice()
    flight_record.serve(beacon.files, on_gpu=spec.on_gpus)
    beacon.enter("start")
    world = join(spec)
    if spec.compiles and (reason := compiling.turn_on(world.device)):
        megatron_core.avoid_triton()
        print(f"warning: torch.compile does not work here, so the steps are slower. {reason}")
    return world


def _start_or_resume(attempt: Attempt, spec: Spec, world: World, beacon: Heartbeat) -> _Start:
    started, read_before = time.monotonic(), bytes_read()
    beacon.enter("load")
    checkpoint = find_checkpoint(attempt, world)
    manifest = checkpoint.manifest if checkpoint else None
    base_files = describe_base(attempt, world) if spec.lora.rank else {}
    if manifest:
        lora_base.require_same(attempt.run, base_files, manifest.base)
    kernels = choose_kernels(spec)
    checked = bytes_read() - read_before
    trainer = Trainer(spec, kernels, world.device)
    beacon.enter("load")
    # Building the model reads Python modules, which do not count.
    read_before = bytes_read()
    progress = _fill(trainer, checkpoint, attempt, world)
    read = sum(world.gather(checked + bytes_read() - read_before))
    if world.leads:
        fresh = f"weights from {spec.init_from.path}" if spec.init_from.path else "new weights"
        origin = f"resumed from step {progress.step}" if manifest else fresh
        print(f"{origin}; {kernels} kernels on {world.device.type}")
        attempt.record(
            "resumed" if manifest else "initialised",
            step=progress.step,
            kernels=kernels,
            device=world.device.type,
            read_bytes=read,
            seconds=round(time.monotonic() - started, 3),
        )
    return _Start(trainer, progress, manifest.step if manifest else None, base_files)


def _fill(trainer: Trainer, checkpoint: Checkpoint | None, attempt: Attempt, world: World) -> Progress:
    if not checkpoint:
        return _first_weights(trainer, attempt, world)
    if trainer.spec.lora.rank:
        _first_weights(trainer, attempt, world)
    restore(trainer, checkpoint)
    return Progress.at(checkpoint.manifest)


def _first_weights(trainer: Trainer, attempt: Attempt, world: World) -> Progress:
    if trainer.spec.init_from.path:
        return load_origin(trainer, attempt, world)
    draw_weights(trainer)
    return Progress()


def leave(world: World, beacon: Heartbeat) -> None:
    beacon.enter("end")
    # Rank 0 holds the rendezvous, and may still be committing.
    world.anyone(False)
    torch.distributed.destroy_process_group()
