"""Times two things in alternating pairs, since a noisy machine spoils any single figure."""

import statistics
import time


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(title, ours, theirs, pairs, before=lambda: None):
    """Prints how many times as fast ours is."""
    seconds = {ours: [], theirs: []}
    for pair in range(pairs):
        for work in (ours, theirs) if pair % 2 else (theirs, ours):
            before()
            seconds[work].append(timed(work))
    ratios = [slow / fast for fast, slow in zip(seconds[ours], seconds[theirs], strict=True)]
    medians = f"{statistics.median(seconds[ours]):.2f} s against {statistics.median(seconds[theirs]):.2f} s"
    spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}: {statistics.median(ratios):.2f} times as fast, {spread} ({medians})", flush=True)
