import random
from itertools import combinations
from statistics import fmean

import pytest
from scipy.stats import binomtest

from reprise.artifacts.formats.problems import ScoredResponse
from reprise.engines.evaluation.measures import measure
from reprise.engines.evaluation.statistics import fewest_problems, mean_interval, paired_gain, problems_needed


def pairs(source, rows, won, lost):
    outcomes = {(0, 1): won, (1, 0): lost, (1, 1): 0.3, (0, 0): 0.7 - won - lost}
    return tuple(zip(*source.choices(list(outcomes), list(outcomes.values()), k=rows), strict=True))


@pytest.mark.parametrize(
    ("rows", "won", "lost"),
    [
        (30, 0.1, 0.1),
        (60, 0.0, 0.2),
        pytest.param(200, 0.05, 0.05, marks=pytest.mark.slow),
        pytest.param(200, 0.4, 0.05, marks=pytest.mark.slow),
    ],
)
def test_the_interval_covers_the_true_gain_about_95_times_in_100(rows, won, lost):
    source = random.Random(0)
    intervals = [paired_gain(*pairs(source, rows, won, lost)) for _ in range(3000)]
    assert 0.935 < fmean(each.low <= won - lost <= each.high for each in intervals) < 0.98


@pytest.mark.parametrize(("rows", "samples"), [(30, 16), pytest.param(100, 4, marks=pytest.mark.slow)])
def test_the_intervals_of_sampled_responses_cover_at_least_as_often(rows, samples):
    """Problems differ in difficulty, and training helps some more than others."""
    source, gains, means = random.Random(0), [], []
    for _ in range(1500):
        chances = [0.7 * source.betavariate(0.5, 0.5) for _ in range(rows)]
        better = [chance + source.uniform(0, 0.2) for chance in chances]
        before, after = (
            [sum(source.random() < chance for _ in range(samples)) / samples for chance in model]
            for model in (chances, better)
        )
        gain, mean = paired_gain(before, after), mean_interval(before, rows * samples)
        gains.append(gain.low <= 0.1 <= gain.high)
        means.append(mean.low <= 0.35 <= mean.high)
    assert fmean(gains) > 0.95
    assert fmean(means) > 0.95


def test_more_samples_show_a_gain_that_one_response_to_each_problem_does_not():
    source, shown = random.Random(0), {1: [], 16: []}
    for samples, outcomes in shown.items():
        for _ in range(100):
            before, after = (
                [sum(source.random() < chance for _ in range(samples)) / samples for _ in range(100)]
                for chance in (0.4, 0.5)
            )
            outcomes.append(paired_gain(before, after).low > 0)
    assert fmean(shown[1]) < 0.5 < 0.9 < fmean(shown[16])


def test_a_few_rows_prove_nothing():
    assert paired_gain([0, 0], [1, 1]).low < 0
    assert paired_gain([0.25, 0.5], [0.5, 0.75]).low < 0


@pytest.mark.parametrize(("won", "lost"), [(3, 0), (4, 0), (12, 5), (14, 5), (0, 0), (50, 0), (0, 50)])
def test_the_interval_excludes_zero_just_when_mcnemars_test_does(won, lost):
    same = 50 - won - lost
    interval = paired_gain([0] * won + [1] * lost + [1] * same, [1] * won + [0] * lost + [1] * same)
    assert -1 <= interval.low <= (won - lost) / 50 <= interval.high <= 1
    assert (interval.low > 0 or interval.high < 0) == ((won - lost) ** 2 > 3.841 * (won + lost))


@pytest.mark.parametrize("right", [0, 1, 13, 30])
@pytest.mark.parametrize("copies", [1, 32])
def test_accuracy_has_wilsons_interval_and_copies_of_a_response_do_not_narrow_it(right, copies):
    measures = measure([[ScoredResponse(float(row < right))] * copies for row in range(30)])
    wilson = binomtest(right, 30).proportion_ci(method="wilson")
    assert (measures.accuracy_low, measures.accuracy_high) == pytest.approx(wilson, abs=1e-9)


def test_pass_at_k_is_the_share_of_all_k_subsets_with_a_right_response():
    problems = [[float(number < right) for number in range(6)] for right in (0, 1, 2, 5)]
    measures = measure([list(map(ScoredResponse, scores)) for scores in problems])
    expected = {str(k): fmean(fmean(map(max, combinations(scores, k))) for scores in problems) for k in (2, 4, 6)}
    assert (measures.pass_at, measures.accuracy) == (pytest.approx(expected), pytest.approx(8 / 24))


@pytest.mark.parametrize(("finals", "score"), [("7785", 1), ("7885", 0), ("7788", 0.5), ("7---", 1), ("----", 0)])
def test_the_majority_is_of_final_answers_and_a_tie_is_shared(finals, score):
    voted = [ScoredResponse(float(final == "7"), None if final == "-" else final) for final in finals]
    assert measure([voted, [ScoredResponse(0.0, "1")] * 4]).majority == score / 2


def test_a_response_without_a_reward_is_neither_right_nor_wrong():
    measures = measure(
        [
            [ScoredResponse(1.0, "7"), ScoredResponse(None)],
            [ScoredResponse(None)] * 2,
            [ScoredResponse(0.0, "1", cut_off=True)] * 2,
        ]
    )
    assert (measures.accuracy, measures.pass_at, measures.majority) == (0.5, {"2": 0.5}, 0.5)
    assert (measures.failed, measures.cut_off) == (3, pytest.approx(1 / 3))


@pytest.mark.parametrize(("gain", "bound"), [(0.05, 0), (0.1, 0.05), (0.02, -0.01)])
def test_the_fewest_problems_is_where_the_best_case_begins_to_pass(gain, bound):
    fewest = fewest_problems(gain, bound)
    rows = [count for count in range(50, 1000, 50) if (gain * count) % 1 < 1e-9]
    for count in rows:
        won = round(gain * count)
        assert (paired_gain([0] * count, [1] * won + [0] * (count - won)).low > bound) == (count >= fewest)
    assert rows[0] < 1.5 * fewest < rows[-1]


def test_the_rows_that_are_said_to_be_needed_show_the_gain_about_4_times_in_5():
    source = random.Random(0)
    needed = problems_needed(*pairs(source, 5000, 0.1, 0.05), gain=0.05, bound=0)
    assert 0.75 < fmean(paired_gain(*pairs(source, needed, 0.1, 0.05)).low > 0 for _ in range(1000)) < 0.87
