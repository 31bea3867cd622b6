"""Warns of a dataset that looks sorted: its documents resemble their neighbours more than they do distant ones."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from staffel.data.corpus.datasets import Dataset
from staffel.data.corpus.holdout import choose_spans
from staffel.spec.findings import Findings
from staffel.system.reuse import reusable

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Each pair costs a few seeks on a shared file system, so only the datasets with the largest weights are sampled.
_MAX_DATASETS, _MAX_PAIRS, _MIN_PAIRS = 8, 256, 32
_READ_TOKENS, _FEATURES = 256, 1 << 12
# `_share_beaten` is 0.5 for shuffled data, and 0.75 for two languages of equal size, one after the other.
_MIN_SHARE, _DEVIATIONS = 0.57, 4


def warn_if_sorted(datasets: Sequence[Dataset], known_files: Collection[str], findings: Findings) -> None:
    """Warn of sorted text datasets with new files. Chat examples are packed by length, whatever their order."""
    texts = [dataset for dataset in datasets if dataset.weight and not dataset.has_examples]
    new = [dataset for dataset in texts if any(shard.file.fingerprint not in known_files for shard in dataset.shards)]
    heaviest = sorted(new, key=lambda dataset: -(dataset.weight or 0))[:_MAX_DATASETS]
    # The weight does not change the answer, which a sweep of blends can therefore reuse.
    for dataset in filter(_looks_sorted, (replace(dataset, weight=1.0) for dataset in heaviest)):
        findings.warn(
            "data.sets",
            f"dataset {dataset.name} looks sorted: its documents resemble the neighbours that share their samples. "
            "Unlike Megatron-LM, Staffel does not reorder documents. Train on the output of `staffel shuffle`.",
        )


@reusable
def _looks_sorted(dataset: Dataset) -> bool:
    import numpy as np

    pairs = list(_adjacent_pairs(dataset))
    if len(pairs) < _MIN_PAIRS:
        return False
    features = np.array([[_features(ids) for ids, _ in pair] for pair in pairs])
    features -= features.mean((0, 1))
    features /= np.linalg.norm(features, axis=2, keepdims=True) + 1e-9
    sizes = np.log1p([[length for _, length in pair] for pair in pairs])
    by_content, by_length = features[:, 0] @ features[:, 1].T, -abs(sizes[:, :1] - sizes[:, 1])
    # In shuffled data, the share is a mean of quantiles that are uniform on [0, 1], each with a variance of 1/12.
    threshold = max(_MIN_SHARE, 0.5 + _DEVIATIONS / math.sqrt(12 * len(pairs)))
    return max(_share_beaten(by_content), _share_beaten(by_length)) > threshold


def _adjacent_pairs(dataset: Dataset) -> Iterator[list[tuple[NDArray[np.integer], int]]]:
    """Yield pairs of adjacent documents from all over the dataset, each as its first ids and its length."""
    files = [shard.file for shard in dataset.shards]
    counts = [file.document_count() for file in files]
    pairs = min(_MAX_PAIRS, sum(counts) // 2)
    for file, spans in zip(files, choose_spans(counts, 2 * pairs, pairs, seed=0), strict=True):
        for first in (first for first, end in spans if end - first == 2):
            start, middle, end = file.document_starts(range(first, first + 3))
            lengths = {start: middle - start, middle: end - middle}
            if min(middle - start, end - middle) > 0:
                yield [(file.read(at, min(length, _READ_TOKENS)), length) for at, length in lengths.items()]


def _features(ids: NDArray[np.integer]) -> NDArray[np.float32]:
    """Return a vector that marks which ids and pairs of ids occur. Single ids say little if they are bytes."""
    import numpy as np

    found, wide = np.zeros(_FEATURES, np.float32), ids.astype(np.int64)
    found[wide % _FEATURES] = found[(wide[:-1] * 257 + wide[1:]) % _FEATURES] = 1
    return found


def _share_beaten(similarity: NDArray[np.floating]) -> float:
    """Return how often a document is more like its neighbour (the diagonal) than like another pair's document."""
    own = similarity.diagonal()[:, None]
    return float((own > similarity + 1e-6).mean() + (abs(own - similarity) <= 1e-6).mean() / 2)
