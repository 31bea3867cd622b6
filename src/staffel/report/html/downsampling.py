"""Reduces a curve of any length to a fixed number of points, and keeps every spike."""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]
MOST_BUCKETS = 2000


class Curve:
    """A curve whose steps fall into buckets of one width. Each bucket keeps its lowest point, highest point and mean.

    A point is a row of step, tokens and value. Widths are powers of two, so that wider buckets are made of whole
    narrower ones, and points may come in any order.
    """

    def __init__(self) -> None:
        self.width = 1
        self.extremes: Numbers = np.empty((0, 3))
        self._sums: Numbers = np.empty((0, 4))  # For each bucket: the sums of its points' rows, and their count.

    def add(self, points: Numbers) -> None:
        points = points[np.isfinite(points[:, 2])]
        self.extremes = np.vstack([self.extremes, points])
        self._sums = np.vstack([self._sums, np.column_stack([points, np.ones(len(points))])])
        if len(points):
            self._merge(MOST_BUCKETS)

    def thin(self, most_buckets: int) -> None:
        if len(self._sums) > most_buckets:
            self._merge(most_buckets)

    def _merge(self, most_buckets: int) -> None:
        steps = np.sort(self.extremes[:, 0])
        while np.count_nonzero(np.diff(steps // self.width)) >= max(2, most_buckets):
            self.width *= 2
        self.extremes = _extremes(self.extremes, self.width)
        _, bucket = np.unique(self.means[:, 0] // self.width, return_inverse=True)
        self._sums = np.column_stack([np.bincount(bucket, column) for column in self._sums.T])

    @property
    def means(self) -> Numbers:
        return self._sums[:, :3] / self._sums[:, 3:]

    @property
    def median(self) -> float | None:
        return float(np.median(self.means[:, 2])) if len(self._sums) else None

    @property
    def is_thinned(self) -> bool:
        return self._sums[:, 3].sum() > len(self._sums)

    @property
    def last(self) -> float | None:
        return float(self.extremes[-1, 2]) if len(self.extremes) else None


def _extremes(points: Numbers, width: int) -> Numbers:
    """Return each bucket's lowest and highest point, and the curve's two ends, in the order of their steps."""
    steps, bucket = points[:, 0], points[:, 0] // width
    order = np.lexsort((points[:, 2], bucket))
    starts = np.flatnonzero(np.diff(bucket[order], prepend=-np.inf))
    kept = np.unique([*order[starts], *order[starts - 1], steps.argmin(), steps.argmax()])
    return points[kept[steps[kept].argsort()]]
