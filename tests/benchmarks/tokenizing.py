"""`staffel tokenize` against Megatron's method: python -m benchmarks.tokenizing DIRECTORY [PAIRS]

Megatron's method is a pool that encodes one document at a time, into its IndexedDatasetBuilder. Its imports and the
loading of its tokenizer are not timed. Ours is the whole command.
"""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from benchmarks.pairs import compare
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from support import STAFFEL
from support.texts import MANUALS, XLM_R, sections, write_jsonl
from transformers import AutoTokenizer

CORES = len(os.sched_getaffinity(0))
os.environ["TOKENIZERS_PARALLELISM"] = "false"
TOKENIZER = AutoTokenizer.from_pretrained(XLM_R, model_max_length=10**9)


def encode(line):
    return [*TOKENIZER(json.loads(line)["text"], add_special_tokens=False).input_ids, TOKENIZER.eos_token_id]


def megatron():
    builder = IndexedDatasetBuilder("theirs.bin", np.int32)
    with multiprocessing.get_context("fork").Pool(CORES) as pool, Path("10.jsonl").open() as lines:
        for ids in pool.imap(encode, lines, 32):
            builder.add_document(torch.tensor(ids), [len(ids)])
    builder.finalize("theirs.idx")


def start(source):
    shutil.rmtree("ours", ignore_errors=True)
    command = [STAFFEL, "tokenize", source, "--tokenizer", XLM_R, "--output=ours/tokens"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def peak_megabytes(source):
    """Of all its processes together, with shared pages counted once."""
    process, peak = start(source), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [parent := psutil.Process(process.pid), *parent.children()]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(0.2)
    assert process.returncode == 0
    return round(peak / 1e6)


def main(directory, pairs=5):
    Path(directory).mkdir(parents=True)
    os.chdir(directory)
    texts = [text for manual in MANUALS for text in sections(manual)]
    sizes = {times: write_jsonl(f"{times}.jsonl", texts * times).stat().st_size for times in (2, 10, 20)}
    compare(f"{sizes[10] / 1e6:.0f} MB on {CORES} cores", lambda: start("10.jsonl").wait(), megatron, int(pairs))
    for suffix in (".bin", ".idx"):
        assert Path(f"ours/tokens{suffix}").read_bytes() == Path(f"theirs{suffix}").read_bytes()
    for times in (2, 20):
        print(f"peak memory for {sizes[times] / 1e6:.0f} MB: {peak_megabytes(f'{times}.jsonl')} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
