"""Measures things in turn, since a noisy machine spoils any single figure."""

import statistics
import time


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turn(measures, rounds):
    """Each one's seconds in each round. Every other round runs backwards."""
    seconds = {measure: [] for measure in measures}
    for number in range(int(rounds)):
        for measure in reversed(measures) if number % 2 else measures:
            seconds[measure].append(measure())
    return list(seconds.values())


def show(title, ours, theirs):
    """Returns how many times as fast ours is."""
    ratios = [slow / fast for fast, slow in zip(ours, theirs, strict=True)]
    medians = f"{statistics.median(ours):.3g} s against {statistics.median(theirs):.3g} s"
    spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}: {statistics.median(ratios):.2f} times as fast, {spread} ({medians})", flush=True)
    return statistics.median(ratios)


def compare(title, ours, theirs, pairs, before=lambda: None):
    def timing(work):
        return lambda: (before(), timed(work))[1]

    return show(title, *in_turn([timing(ours), timing(theirs)], pairs))
