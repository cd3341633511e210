"""Intervals and the gate on scores between 0 and 1, by simulation and against SciPy."""

import random
from operator import sub
from statistics import fmean

import pytest
from scipy.stats import ttest_1samp, ttest_rel

from reprise.artifacts.formats.problems import ScoredResponse
from reprise.engines.evaluation.gate import Bounds, judge
from reprise.engines.evaluation.measures import gain_interval, measure

TRIALS = 400
# Each draws one row's score. The second item is its true mean.
JUDGES = {
    "smooth": (lambda source: source.betavariate(8, 2), 0.8),
    "five grades": (lambda source: source.randrange(5) / 4, 0.5),
    "mostly 0 or 1": (lambda source: source.choices([0, 0.5, 1], [10, 1, 9])[0], 0.475),
    "rarely 0": (lambda source: 0.9 * (source.random() > 0.04), 0.864),
    "near 0": (lambda source: source.betavariate(0.2, 3.8), 0.05),
}
ROWS = [30, pytest.param(200, marks=pytest.mark.slow)]


def problems(scores):
    return [[ScoredResponse(score)] for score in scores]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("kind", JUDGES)
def test_the_intervals_of_a_mean_and_of_a_gain_cover_95_times_in_100(kind, rows):
    (draw, mean), source, means, gains = JUDGES[kind], random.Random(0), [], []
    for _ in range(TRIALS):
        before = [draw(source) for _ in range(rows)]
        after = [1.0 if source.random() < 0.1 else draw(source) for _ in range(rows)]
        measured, gain = measure(problems(before), "score"), gain_interval(problems(before), problems(after))
        means.append(measured.accuracy_low <= mean <= measured.accuracy_high)
        gains.append(gain.low <= 0.1 * (1 - mean) <= gain.high)
    assert min(fmean(means), fmean(gains)) >= 0.94  # 95%, less one standard error of the simulation


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("kind", JUDGES)
def test_of_two_equal_models_one_passes_at_most_5_times_in_100(kind, rows):
    draw, source = JUDGES[kind][0], random.Random(0)
    pairs = ([problems(draw(source) for _ in range(rows)) for _ in "ab"] for _ in range(TRIALS))
    assert fmean(judge("a", "it", *pair, Bounds(0, 0.05)).passed for pair in pairs) <= 0.05


def test_a_small_gain_on_most_rows_that_rare_losses_cancel_fools_a_t_test_but_not_the_gate():
    source, ours, theirs = random.Random(0), [], []
    for _ in range(TRIALS):
        before = [source.uniform(0.7, 0.9) for _ in range(50)]
        after = [0 if source.random() < 0.02 else each / 0.98 for each in before]
        ours.append(judge("a", "it", problems(before), problems(after), Bounds(0, 0.05)).passed)
        theirs.append(ttest_rel(after, before).confidence_interval().low > 0)
    assert fmean(ours) <= 0.05 < 0.2 < fmean(theirs)


@pytest.mark.parametrize("kind", JUDGES)
def test_on_many_rows_the_intervals_are_those_of_scipys_t_tests(kind):
    draw, source = JUDGES[kind][0], random.Random(0)
    before = [draw(source) for _ in range(20_000)]
    after = [(each + draw(source) + 0.1) / 2.1 for each in before]
    measured = measure(problems(before), "score")
    for ours, values, extremes in [
        ((measured.accuracy_low, measured.accuracy_high), before, (0, 1)),
        (gain_interval(problems(before), problems(after)), list(map(sub, after, before)), (-1, 1)),
    ]:
        # Each end allows for one more row, with the most extreme result.
        low, high = (ttest_1samp([*values, extremes[end]], 0).confidence_interval()[end] for end in (0, 1))
        assert ours == pytest.approx((low, high), abs=0.02 * (high - low))
