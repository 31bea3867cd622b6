"""The fit of a ladder's losses, on laws whose truth is known."""

import math
import random

import pytest

from staffel.experiments.ladder.law import Fit, Point
from staffel.experiments.ladder.results import diverged

pytestmark = pytest.mark.slow

# The rungs and the target of configs/teuken7b.yaml.
PLACES = [(size * 10**6, size * 10**6 * ratio) for size in (115, 224, 371, 805) for ratio in (20, 63, 200)]
TARGET = 7_450_000_000, 4 * 10**12


def chinchilla(parameters, tokens):
    """As refitted by Besiroglu et al. 2024, arXiv 2404.10102."""
    return 1.82 + 482 / parameters**0.348 + 2085 / tokens**0.366


def kaplan(parameters, tokens):
    """Kaplan et al. 2020, equation 1.5. It is not of the form that the ladder fits."""
    return ((6.4e13 / parameters) ** (0.076 / 0.103) + 1.8e13 / tokens) ** 0.103


def fit_of(law, scatter=0.0, rng=None, places=PLACES):
    rng = rng or random.Random(0)
    return Fit([Point(*place, law(*place) * math.exp(rng.gauss(0, scatter))) for place in places])


def coverage(law, scatter, ladders, place=TARGET):
    """Return the share of the ranges that hold a run's loss, and the median half-width."""
    rng, hits, widths = random.Random(1), 0, []
    for _ in range(ladders):
        estimate = fit_of(law, scatter, rng).estimate(*place)
        hits += estimate.low <= law(*place) * math.exp(rng.gauss(0, scatter)) <= estimate.high
        widths.append(estimate.high / estimate.loss - 1)
    return hits / ladders, sorted(widths)[ladders // 2]


def test_exact_losses_give_their_law_back_and_a_range_that_grows_with_the_distance():
    fit = fit_of(chinchilla)
    assert list(vars(fit.law).values()) == pytest.approx([1.82, 482, 0.348, 2085, 0.366], rel=1e-3)
    near, far, target = (fit.estimate(*place) for place in (PLACES[-1], (2 * 10**9, 10**12), TARGET))
    assert target.loss == pytest.approx(chinchilla(*TARGET), rel=1e-5)
    assert near.high / near.loss == pytest.approx(1, abs=1e-4)
    assert 1.005 < far.high / far.loss < target.high / target.loss < 1.03


def test_the_range_holds_the_loss_of_scattered_runs_without_being_wide():
    share, width = coverage(chinchilla, 0.004, 30)
    assert share >= 0.9
    assert width < 0.07


def test_the_range_allows_for_a_law_of_another_form_that_fits_the_rungs_well():
    fit = fit_of(kaplan)
    estimate = fit.estimate(*TARGET)
    assert fit.scatter < 0.005
    assert estimate.low < kaplan(*TARGET) < estimate.high


def test_a_largest_size_that_leaves_the_law_widens_the_range():
    bent = fit_of(lambda size, tokens: chinchilla(size, tokens) * (1.015 if size > 5e8 else 1))
    assert bent.backtest_error == pytest.approx(0.015, abs=1e-3)
    estimate = bent.estimate(*TARGET)
    assert estimate.high / estimate.loss > 1.05


def test_a_rung_that_is_worse_than_a_lesser_one_counts_as_diverged():
    points = {f"{size}-{tokens}": Point(size, tokens, chinchilla(size, tokens)) for size, tokens in PLACES}
    assert not diverged(points)
    name = list(points)[7]
    points[name] = points[name]._replace(loss=3.2)
    assert list(diverged(points)) == [name]


@pytest.mark.long
@pytest.mark.parametrize("place", [TARGET, PLACES[-1]])
@pytest.mark.parametrize("scatter", [0.001, 0.006])
@pytest.mark.parametrize("law", [chinchilla, kaplan])
def test_about_nineteen_ranges_in_twenty_hold_the_loss(law, scatter, place):
    share, width = coverage(law, scatter, 100, place)
    print(f"{law.__name__}, scatter {scatter}, {place}: {share:.0%} inside, half-width {width:.1%}")
    assert share >= 0.9
