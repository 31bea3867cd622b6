"""Where one rank's step goes, for Teuken at 1/16 width on one core: python -m benchmarks.step_profile DIRECTORY"""

import sys
import time
from pathlib import Path

import torch
from support import probes
from support.local_job import NARROW_TEUKEN, LocalJob

from staffel.train import housekeeping, state, world
from staffel.train.batches import Batch
from staffel.train.initial_weights import initialise
from staffel.train.trainer import Trainer


def main(directory):
    spec = LocalJob(NARROW_TEUKEN, Path(directory).absolute()).spec
    torch.set_num_threads(1)
    probes.alone()
    world.form_groups(spec)
    housekeeping.keep_freed_memory()
    trainer = Trainer(spec, "torch", torch.device("cpu"))
    initialise(state.weights(trainer), spec)
    ids = torch.randint(spec.model.vocab, (spec.train.global_batch, spec.model.seq))
    batch = Batch(ids, ids.roll(1), torch.ones(len(ids), 1), spec.tokens_per_step)
    trainer.step(1, batch)
    housekeeping.collect_in_step()
    with torch.profiler.profile() as profile:
        started = time.perf_counter()
        trainer.step(2, batch)
        seconds = time.perf_counter() - started
    operations = sorted(profile.key_averages(), key=lambda each: -each.self_cpu_time_total)
    print(f"{seconds:.2f} s under the profiler")
    for each in operations[:20]:
        print(f"{each.self_cpu_time_total / 1e6 / seconds:6.1%} {each.count:6} x {each.key}")
    print(f"{1 - sum(each.self_cpu_time_total for each in operations) / 1e6 / seconds:6.1%} in Python between them")


if __name__ == "__main__":
    main(*sys.argv[1:])
