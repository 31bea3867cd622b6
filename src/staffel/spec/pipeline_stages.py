"""Spreads layers over pipeline stages."""

import heapq


def spread(layers: int, stages: int, chunks: int, first_extra: float, last_extra: float) -> list[int]:
    """Each stage's layers, in multiples of `chunks`, that make the slowest stage fastest.

    The extras are what the first and the last stage do besides, counted in layers.
    """
    counts, loads = [chunks] * stages, [float(chunks)] * stages
    loads[0] += first_extra
    loads[-1] += last_extra
    # Of equals the latest is taken, which holds the fewest activations.
    lightest = sorted((load, -stage) for stage, load in enumerate(loads))
    for _ in range(layers // chunks - stages):
        load, negated = lightest[0]
        counts[-negated] += chunks
        heapq.heapreplace(lightest, (load + chunks, negated))
    return counts
