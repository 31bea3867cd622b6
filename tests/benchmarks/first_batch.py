"""From a rank's imports to its first batch, for 4T tokens in 1,000 sparse shards: python -m benchmarks.first_batch DIR

The rank is alone, so it checks every shard and reads all 1,024 samples, which the ranks of a real job share.
"""

import io
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from benchmarks.pairs import timed
from megatron.core import parallel_state

from staffel.data.corpus.datasets import initial_blend, open_datasets
from staffel.data.corpus.sample_order import DataPosition
from staffel.data.tokenfile import write_index
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.submit.proposal import propose
from staffel.submit.transaction import write_without_job
from staffel.train.batches import BatchReader

SHARDS, SHARD_TOKENS, DOCUMENTS = 1000, 4 * 10**9, 10_000


def write_shards():
    lengths = np.full(DOCUMENTS, SHARD_TOKENS // DOCUMENTS, "<i4").tobytes()
    for number in range(SHARDS):
        write_index(Path(f"{number:03}.idx"), io.BytesIO(lengths), "int32")
        with Path(f"{number:03}.bin").open("wb") as file:
            file.write(np.int32(number).tobytes())
            file.truncate(4 * SHARD_TOKENS)


def first_batch(submission, step):
    spec, datasets = submission.spec(), open_datasets(submission)
    assert all(shard.file.is_unchanged() for each in datasets for shard in each.shards)
    position = (
        DataPosition()
        .with_blend(initial_blend(datasets))
        .advanced(step * spec.train.global_batch)
        .with_blend(initial_blend(datasets))
    )
    assert BatchReader(spec, datasets, position).training(position.samples).tokens.shape == (1024, 4096)


def main(directory):
    Path(directory).mkdir(parents=True)
    os.chdir(directory)
    write_shards()
    torch.distributed.init_process_group("gloo", "file://" + str(Path("store").absolute()), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    blend = ", ".join(f"{{name: s{tens}, path: '{tens:02}?', weight: {tens + 1.5}}}" for tens in range(SHARDS // 10))
    overrides = ["site=local", "job.nodes=1", "parallel={tensor: 1, pipeline: 1}", f"data.sets=[{blend}]"]
    overrides.append("validation.split=0.005")
    with tempfile.TemporaryDirectory() as temp_dir:
        submission = write_without_job(propose("teuken7b", overrides, SubmitOptions(assume_fits=True), Path(temp_dir)))
    spans = sum(len(shard.validation_spans) for each in open_datasets(submission) for shard in each.shards)
    print(f"{spans:,} held-out spans")
    for step in (0, 1000, submission.spec().train.steps - 1):
        print(f"step {step:,}: {timed(partial(first_batch, submission, step)):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
