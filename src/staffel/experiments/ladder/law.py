"""Fits the scaling law L = E + A / N^alpha + B / D^beta to the rungs' losses, and gives its forecasts a range.

The law is that of Hoffmann et al. 2022 (arXiv 2203.15556), fitted by least squares to the logarithm of the loss. A
range has two independent parts: what the rungs' scatter leaves uncertain, and an allowance for the law itself being
wrong, which grows with the distance from the rungs.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

from staffel.run.loss_forecast import LossEstimate

CONFIDENCE = 0.95
# Five constants need three sizes, and their scatter a few more rungs than constants.
FEWEST_SIZES, FEWEST_RUNGS = 3, 8
LOWEST_EXPONENT, HIGHEST_EXPONENT = 0.02, 1.5
# For each tenfold of compute beyond the rungs, the law is taken to be off by at least this share of the loss.
_LEAST_DRIFT = 0.01
_STARTING_EXPONENTS = (0.2, 0.7)

_Floats = NDArray[np.float64]


class Point(NamedTuple):
    parameters: int
    tokens: int
    loss: float


@dataclass(frozen=True)
class Law:
    irreducible: float  # E
    size_factor: float  # A
    alpha: float
    token_factor: float  # B
    beta: float

    def loss(self, parameters: float, tokens: float) -> float:
        return self.irreducible + self.size_factor / parameters**self.alpha + self.token_factor / tokens**self.beta

    def __str__(self) -> str:
        size, tokens = f"{self.size_factor:.4g} / N^{self.alpha:.3f}", f"{self.token_factor:.4g} / D^{self.beta:.3f}"
        return f"L = {self.irreducible:.3f} + {size} + {tokens}"


class Fit:
    """The law that fits the points best. There must be at least `FEWEST_RUNGS`, of `FEWEST_SIZES` sizes."""

    def __init__(self, points: Sequence[Point]) -> None:
        self.points = list(points)
        self._curve = _Curve(points)
        self.law = self._curve.law
        # The standard deviation of a rung's loss around the law, as a share of the loss.
        self.scatter = math.sqrt(sum(self.error(point) ** 2 for point in points) / self._freedom)
        self.backtest_error, self._drift = self._backtest()

    def error(self, point: Point) -> float:
        """Return how far a loss lies above the law, as a share."""
        return math.log(point.loss / self.law.loss(point.parameters, point.tokens))

    def estimate(self, parameters: int, tokens: int) -> LossEstimate:
        loss = self.law.loss(parameters, tokens)
        quantile = stats.t.ppf((1 + CONFIDENCE) / 2, self._freedom)
        # The 1 is for the forecast run's own scatter.
        scatter = quantile * self.scatter * math.sqrt(1 + self._curve.leverage(parameters, tokens))
        half_width = math.hypot(scatter, self._drift * _decades_beyond(self.points, parameters, tokens))
        factor = math.exp(min(half_width, 10))
        return LossEstimate(tokens, loss, loss / factor, loss * factor)

    @property
    def _freedom(self) -> int:
        return len(self.points) - 5

    def _backtest(self) -> tuple[float | None, float]:
        """Forecast the largest rung from the smaller sizes. Return the error, and the drift for each tenfold."""
        largest = max(self.points)
        smaller = [point for point in self.points if point.parameters < largest.parameters]
        if len({point.parameters for point in smaller}) < FEWEST_SIZES or len(smaller) <= 5:
            return None, 2 * _LEAST_DRIFT
        error = math.log(largest.loss / _Curve(smaller).law.loss(largest.parameters, largest.tokens))
        decades = max(0.3, _decades_beyond(smaller, largest.parameters, largest.tokens))
        return error, max(_LEAST_DRIFT, abs(error) / decades)


def _decades_beyond(points: Sequence[Point], parameters: int, tokens: int) -> float:
    """Return the tenfolds by which a model's size, and those by which its length, lie outside the points', added up."""
    ranges = ([point.parameters for point in points], parameters), ([point.tokens for point in points], tokens)
    return sum(math.log10(max(1, value / max(known), min(known) / value)) for known, value in ranges)


class _Curve:
    """The least-squares fit. Sizes and lengths are relative to their geometric means, which conditions it well."""

    def __init__(self, points: Sequence[Point]) -> None:
        logs = np.log(np.array(points, float))
        self._centre = logs[:, :2].mean(axis=0)
        places, losses, typical = logs[:, :2] - self._centre, logs[:, 2], math.exp(logs[:, 2].mean())
        solutions = (
            optimize.least_squares(
                lambda constants: np.log(_loss(constants, places)) - losses,
                [typical / 2, typical / 4, alpha, typical / 4, beta],
                lambda constants: _gradients(constants, places),
                bounds=(
                    [0, 0, LOWEST_EXPONENT, 0, LOWEST_EXPONENT],
                    [np.inf, np.inf, HIGHEST_EXPONENT, np.inf, HIGHEST_EXPONENT],
                ),
                gtol=1e-12,
            )
            for alpha, beta in itertools.product(_STARTING_EXPONENTS, repeat=2)
        )
        self._constants = min(solutions, key=lambda solution: solution.cost).x
        self._sensitivity = np.linalg.pinv(_gradients(self._constants, places))

    @property
    def law(self) -> Law:
        irreducible, size_part, alpha, token_part, beta = map(float, self._constants)
        size, tokens = map(math.exp, self._centre)
        return Law(irreducible, size_part * size**alpha, alpha, token_part * tokens**beta, beta)

    def leverage(self, parameters: int, tokens: int) -> float:
        """Return the variance of the law's value there, as a multiple of the variance of one rung's loss."""
        gradient = _gradients(self._constants, np.log([[float(parameters), float(tokens)]]) - self._centre)
        return float(((gradient @ self._sensitivity) ** 2).sum())


def _loss(constants: _Floats, places: _Floats) -> _Floats:
    irreducible, size_part, alpha, token_part, beta = constants
    return irreducible + size_part * np.exp(-alpha * places[:, 0]) + token_part * np.exp(-beta * places[:, 1])


def _gradients(constants: _Floats, places: _Floats) -> _Floats:
    """Return the derivatives of the loss's logarithm by the five constants, with a row for each place."""
    _, size_part, alpha, token_part, beta = constants
    size, tokens = np.exp(-alpha * places[:, 0]), np.exp(-beta * places[:, 1])
    columns = np.ones(len(places)), size, -size_part * size * places[:, 0], tokens, -token_part * tokens * places[:, 1]
    return np.stack(columns, axis=1) / _loss(constants, places)[:, None]
