import numpy as np
import pytest
from scipy import stats

from reprise.engines.evaluation.statistics import Interval
from reprise.engines.parity.verdict import difference_interval, is_within

TRIALS = 2000
# 5%, and three standard errors of that many trials.
MOST_ERRORS = 0.05 + 3 * (0.05 * 0.95 / TRIALS) ** 0.5


def test_agrees_with_scipys_interval_and_its_two_one_sided_tests():
    random, verdicts = np.random.default_rng(0), set()
    for _ in range(60):
        first, second = (random.normal(random.normal(), random.uniform(0.1, 1), random.integers(3, 9)) for _ in "12")
        interval = difference_interval(first.tolist(), second.tolist())
        assert interval == pytest.approx(stats.ttest_ind(second, first, equal_var=False).confidence_interval(0.9))
        above, below = (
            stats.ttest_ind(second - bound, first, equal_var=False, alternative=side).pvalue
            for bound, side in [(-1, "greater"), (1, "less")]
        )
        worse = max(above, below)
        assert is_within(interval, 1) is (True if worse < 0.05 else False if worse > 0.95 else None)
        verdicts.add(is_within(interval, 1))
    assert verdicts == {True, False, None}


def test_agrees_with_a_table_of_students_t():
    """Both variances are 1, so there are 4 degrees of freedom, at which the 95th percentile is 2.132."""
    reach = 2.132 * (2 / 3) ** 0.5
    assert difference_interval([1, 2, 3], [6, 7, 8]) == pytest.approx((5 - reach, 5 + reach), abs=1e-3)
    assert difference_interval([2] * 3, [7] * 3, least_spread=1) == pytest.approx((5 - reach, 5 + reach), abs=1e-3)


def test_the_degrees_of_freedom_are_welchs():
    """One side has all the variance, 2.5 over five runs. That leaves 4 degrees of freedom, where pooling gives 6."""
    reach = 2.132 * (2.5 / 5) ** 0.5
    assert difference_interval([1, 2, 3, 4, 5], [7] * 3) == pytest.approx((4 - reach, 4 + reach), abs=1e-3)


def simulated(difference, spreads, correlation=0.0):
    """The verdicts for three seeds a side, and a margin of 1."""
    random = np.random.default_rng(0)
    own, shared = random.normal(size=(TRIALS, 2, 3)), random.normal(size=(TRIALS, 1, 3))
    runs = ((1 - correlation) ** 0.5 * own + correlation**0.5 * shared) * np.c_[list(spreads)] + np.c_[[0, difference]]
    return [is_within(difference_interval(*sides), 1) for sides in runs.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize(("spreads", "correlation"), [((0.2, 0.2), 0), ((0.05, 0.3), 0), ((0.2, 0.2), 0.9)])
def test_at_the_margin_each_wrong_verdict_comes_one_time_in_twenty_at_most(spreads, correlation):
    verdicts = simulated(1, spreads, correlation)
    assert max(verdicts.count(True), verdicts.count(False)) / TRIALS <= MOST_ERRORS


@pytest.mark.slow
def test_three_seeds_decide_if_they_vary_by_a_quarter_of_the_margin_and_seldom_if_by_all_of_it():
    assert simulated(0, (0.25, 0.25)).count(True) / TRIALS > 0.95
    assert simulated(0, (1, 1)).count(None) / TRIALS > 0.9


def test_two_seeds_give_no_interval_however_clear_they_look():
    assert difference_interval([0, 0, 0], [9, 9]) is None
    assert is_within(None, 1) is None


def test_a_tie_on_a_coarse_measure_is_no_proof():
    assert difference_interval([0.5] * 3, [0.5] * 3) == Interval(0, 0)
    assert is_within(difference_interval([0.5] * 3, [0.5] * 3, least_spread=0.1), 0.05) is None
