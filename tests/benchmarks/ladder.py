"""Whether a ladder forecasts the validation loss of a model with four times its largest rung's compute.

The forecast is to be within 3%, and the loss inside its range. The text is the Debian Reference in five languages,
with a byte-pair vocabulary of 1,024 that is learnt from it. No model reads any of it twice. The rungs and the forecast
are those of `staffel ladder` and `staffel forecast`, and only the start of the processes is the lab's.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
from support import series, texts
from support.lab import Lab
from support.synthetic_run import command
from tokenizers import ByteLevelBPETokenizer

from staffel.data.tokenfile import write_token_file
from staffel.experiments.ladder.planning import derive_ladder
from staffel.experiments.ladder.rungs import target_flops
from staffel.run.sweep import Member, Sweep

TARGET = Path(__file__).with_name("ladder_target.yaml")
# This share gives the largest ladder that stays below a quarter of the target's FLOPs.
SHARE, LEAST_FACTOR, MOST_ERROR = 0.6, 4, 0.03
_END_OF_DOCUMENT = 1023


def write_text(prefix):
    """Write each section as a document, without the padding of its tables."""
    sections = [re.sub(r"([ -])\1+", r"\1", part) for manual in texts.MANUALS for part in texts.sections(manual)]
    assert len(texts.MANUALS) == 5, "Install the Debian Reference, as .ci/run does."
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(sections, _END_OF_DOCUMENT, show_progress=False)
    documents = [np.array([*encoded.ids, _END_OF_DOCUMENT]) for encoded in tokenizer.encode_batch(sections)]
    write_token_file(str(prefix), documents, _END_OF_DOCUMENT)


def train_ladder(lab, ladder, overrides):
    ladder.write_record()
    Sweep(ladder.directory, members=[Member(entry.name, entry.overrides) for entry in ladder.entries]).write()
    for entry in ladder.entries:
        lab.supervise(lab.freeze(TARGET, *overrides, *entry.overrides, f"run_dir={ladder.directory / entry.name}"))


def judge(directory, loss):
    final = json.loads((directory / "forecast.json").read_text())["final"]
    error, is_inside = final["loss"] / loss - 1, final["low"] <= loss <= final["high"]
    print(f"The target's validation loss is {loss:.4f}, {'inside' if is_inside else 'outside'} the range.")
    print(f"The forecast is off by {error:+.2%}, which {'meets' if abs(error) <= MOST_ERROR else 'misses'} the goal.")


def main(directory):
    directory.mkdir(parents=True)
    lab = Lab(directory)
    write_text(directory / "text")
    overrides = [f"data.sets=[{directory}/text]", f"run_dir={directory}/target"]
    ladder = derive_ladder(str(TARGET), overrides, None, SHARE)
    factor = target_flops(ladder.target) / max(rung.flops for rung in ladder.rungs)
    assert factor >= LEAST_FACTOR
    train_ladder(lab, ladder, overrides)
    print(command("forecast", ladder.directory))
    print(f"The target has {factor:.1f} times the FLOPs of the largest rung.", flush=True)
    judge(ladder.directory, series(lab.supervise(lab.freeze(TARGET, *overrides)), "validation_loss")[-1])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
