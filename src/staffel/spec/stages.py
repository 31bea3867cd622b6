"""Spreads layers over pipeline stages."""


def spread(layers: int, stages: int, chunks: int, first_extra: float, last_extra: float) -> list[int]:
    """Each stage's layers, in multiples of `chunks`, that make the slowest stage fastest.

    The extras are what the first and the last stage do besides, counted in layers.
    """
    counts, loads = [chunks] * stages, [float(chunks)] * stages
    loads[0] += first_extra
    loads[-1] += last_extra
    for _ in range(layers // chunks - stages):
        # Of equals the latest, which holds the fewest activations.
        stage = stages - 1 - loads[::-1].index(min(loads))
        counts[stage] += chunks
        loads[stage] += chunks
    return counts
