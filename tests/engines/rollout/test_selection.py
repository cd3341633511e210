"""Prompt selection, over rows whose true success rates are known."""

import random
from collections import Counter
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats.checkpoints import DataPosition
from reprise.artifacts.formats.outputs import Part
from reprise.artifacts.formats.success_rates import SuccessRates
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.prompt_order import PromptOrder
from reprise.engines.rollout.selection import PASSES_BETWEEN_TURNS, PromptSelector, problem_keys, success_rate

SAMPLES, STEP = 8, 4
# Two fifths are never solved, two fifths always, and a fifth half of the time.
MOSTLY_FLAT = [0, 0, 1, 1, 0.5] * 40


def keys_of(rows):
    return problem_keys(Prompt(row, f"question {row}", [1], "7") for row in rows)


def selector_of(rows, rates=None, begun=(), parts=(), seed=0):
    keys = keys_of(range(rows))
    return PromptSelector(PromptOrder(rows, seed, parts), seed, keys, rates or SuccessRates.unknown(keys), dict(begun))


def group_of(index, rewards):
    return SimpleNamespace(responses=[SimpleNamespace(group=index, reward=each, right=each == 1) for each in rewards])


def train(selector, truth, indexes):
    """Gives each prompt's choice."""
    made = []
    for first in indexes[::STEP]:
        groups = []
        for index in range(first, first + STEP):
            made.append(choice := selector.choose(index))
            luck = random.Random(index)
            groups.append(group_of(index, [float(luck.random() < truth[choice.row]) for _ in range(SAMPLES)]))
        selector.settle(groups)
    return made


def test_the_first_pass_is_the_plain_order_and_later_ones_have_more_mixed_groups():
    rows = len(MOSTLY_FLAT)
    made = train(selector_of(rows), MOSTLY_FLAT, range(5 * rows))
    assert [each.row for each in made[:rows]] == list(map(PromptOrder(rows, 0).row_of, range(rows)))
    # A fifth of the quarter that has its turn, and 0.2 / (0.2 + 0.8 * 0.05) of the rest at best.
    assert 0.55 < fmean(MOSTLY_FLAT[each.row] == 0.5 for each in made[rows:]) < 0.72


def test_the_prompts_that_the_alarms_count_are_every_row_once_in_four_passes():
    rows = len(MOSTLY_FLAT)
    made = train(selector_of(rows), MOSTLY_FLAT, range((1 + PASSES_BETWEEN_TURNS) * rows))
    assert sorted(each.row for each in made[rows:] if each.is_fair) == list(range(rows))


def test_weekly_runs_of_one_pass_starve_no_row():
    rows, seen = len(MOSTLY_FLAT), Counter()
    train(selector := selector_of(rows), MOSTLY_FLAT, range(rows))
    for _ in range(PASSES_BETWEEN_TURNS):
        selector = selector_of(rows, selector.rates.for_next_run(starts_over=False))
        made = train(selector, MOSTLY_FLAT, range(rows))
        assert fmean(MOSTLY_FLAT[each.row] == 0.5 for each in made) > 0.5
        seen.update(each.row for each in made)
    assert len(seen) == rows


def test_a_row_that_becomes_solvable_is_found_again():
    train(selector := selector_of(100), [0] * 100, range(200))
    made = train(selector, [0.5] * 10 + [0] * 90, range(200, 1000))
    assert fmean(each.row < 10 for each in made[-200:]) > 0.4


def test_a_mix_keeps_its_weights_when_one_source_is_never_solved():
    parts = [Part(rows=20, weight=3, digest=""), Part(rows=20, weight=1, digest="")]
    made = train(selector_of(40, parts=parts), [0] * 20 + [0.5] * 20, range(400))
    assert sum(each.row < 20 for each in made) == 300


def test_the_fair_sample_of_a_mix_keeps_its_weights_when_one_source_is_in_a_later_pass():
    parts = [Part(rows=40, weight=1, digest=""), Part(rows=2000, weight=1, digest="")]
    made = train(selector_of(2040, parts=parts), [1] * 40 + [0] * 2000, range(2000))
    assert fmean(each.row < 40 for each in made if each.is_fair) == pytest.approx(0.5, abs=0.05)
    assert {each.expects_right for each in made if each.is_fair} == {None}


@pytest.mark.parametrize("algorithm", [{"name": "reinforce_pp"}, {"overlong_tokens": 8}, {"loss": "own:loss"}])
def test_it_is_refused_where_equal_rewards_can_teach(algorithm):
    Method.of(Algorithm(name="dapo"), rollout := Rollout(select_prompts=True))
    with pytest.raises(InputError, match="can learn from those"):
        Method.of(Algorithm(**algorithm), rollout)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    truth=st.lists(st.sampled_from([0, 0.1, 0.5, 1]), min_size=1, max_size=30),
    steps=st.integers(0, 20),
    under_way=st.integers(0, 2 * STEP),
)
def test_a_resumed_run_chooses_what_the_unbroken_one_does(tmp_path_factory, truth, steps, under_way):
    file, done, unbroken = tmp_path_factory.mktemp("rates") / "rates", steps * STEP, selector_of(len(truth))
    for index in range(done + STEP, done + STEP + under_way):  # chosen under older rates than those that are saved
        unbroken.choose(index)
    train(unbroken, truth, range(done))
    unbroken.rates.write(file)
    position = DataPosition.model_validate_json(DataPosition(choices=unbroken.choices).model_dump_json())
    resumed = selector_of(len(truth), SuccessRates.read(file, keys_of(range(len(truth)))), position.choices)
    assert train(resumed, truth, range(done, done + 60)) == train(unbroken, truth, range(done, done + 60))


def test_rates_follow_their_problems_when_rows_come_go_and_move(tmp_path):
    train(selector := selector_of(4), [0, 1, 0, 1], range(4))
    selector.rates.write(tmp_path / "rates")
    keys = keys_of([9, 3, 0, 3])
    rates = SuccessRates.read(tmp_path / "rates", keys)
    np.testing.assert_equal(rates.latest[np.searchsorted(rates.keys, keys)], [np.nan, 1, 0, 1])
    assert rates.describe() == "2 of the 3 problems"

    prompt = Prompt(0, "question", [1], "7")
    assert len(set(problem_keys([prompt, replace(prompt, row=5), replace(prompt, answer="8")]))) == 2
    (tmp_path / "rates").write_bytes((tmp_path / "rates").read_bytes()[:-9])
    with pytest.raises(DamagedError):
        SuccessRates.read(tmp_path / "rates", keys)


@pytest.mark.parametrize(("starts_over", "expected"), [(False, {0: True, 1: False}), (True, {0: None, 1: False})])
def test_a_run_from_the_same_start_does_not_take_a_learnt_row_for_solved(starts_over, expected):
    selector = selector_of(2)
    train(selector, [0, 0], range(4))
    train(selector, [1, 0], range(4, 60))
    following = selector_of(2, selector.rates.for_next_run(starts_over=starts_over))
    assert {each.row: each.expects_right for each in map(following.choose, range(200)) if not each.is_fair} == expected


@pytest.mark.parametrize(
    ("rewards", "rate"),
    [([1, 0, 0, 0], 0.25), ([1, 1], 1), ([0.5, 0.5], 0), ([0.2, 0.3, 0.7, 0.8], 0.5), ([1, None], None)],
)
def test_a_groups_success_rate(rewards, rate):
    assert success_rate(group_of(0, rewards)) == rate
