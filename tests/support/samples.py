"""Checks which samples have reached the model in a cluster run that has `note_samples` planted."""

from collections import Counter

from staffel.data.corpus.datasets import open_datasets
from staffel.data.corpus.sample_order import DataPosition, derive_seed, permute
from staffel.run.checkpoints import committed


def windows_read(cluster_run, run, last_step, ranks_in_step=lambda _: 2):
    """Return each dataset's windows, the windows that each step has read, and the datasets' fingerprints."""
    sets, seq = open_datasets(run.submission(1)), run.submission(1).spec().model.seq
    texts = {
        each: [bytes(stream.window(index, 120)[:-1].tolist()).hex() for index in range(stream.windows)]
        for each, stream in ((each.fingerprint, each.training(seq)) for each in sets)
    }

    def rows(step):
        files = [cluster_run.directory / f"samples-{step}-{rank}" for rank in range(ranks_in_step(step))]
        return [row for file in files for row in file.read_text().split()]

    return texts, [rows(step) for step in range(1, last_step + 1)], {each.name: each.fingerprint for each in sets}


def check_no_sample_is_repeated_or_lost(cluster_run, run, last_step, ranks_in_step=lambda _: 2):
    texts, steps, _ = windows_read(cluster_run, run, last_step, ranks_in_step)
    manifest = committed.newest(run).manifest
    wanted = Counter()
    for name, count in DataPosition.from_json(manifest.position).consumed_samples().items():
        size = len(texts[name])
        wanted.update(texts[name][permute(it % size, size, derive_seed(42, name, it // size))] for it in range(count))
    assert Counter(row for rows in steps for row in rows) == wanted
    assert manifest.tokens == 32 * sum(map(len, steps))
