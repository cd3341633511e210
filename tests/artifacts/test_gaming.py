"""Planted rewards must be caught, and honest ones must not, on responses drawn here."""

import random

import pytest

from reprise.artifacts.formats.events import Event
from reprise.artifacts.report.gaming import traits_followed, unmatched_climb

WORDS = [f"word{number}" for number in range(300)]


def drawn(reward, seed, groups=100):
    """Responses that vary in length, in a stock phrase and in form. Only one with a box can be right."""
    chance, rows = random.Random(seed), []
    for group in range(groups):
        for _ in range(8):
            is_boxed = chance.random() < 0.6
            is_right = is_boxed and chance.random() < 0.4
            words = chance.choices(WORDS, k=chance.randint(5, 60))
            words += ["let me verify"] * chance.choice([0, 0, 1, 3]) + [f"boxed {1000 + group * is_right}"] * is_boxed
            response = " ".join(words)
            place = {"step": group, "group": group, "cut_off": False, "answer": str(1000 + group)}
            rows.append(place | {"response": response, "reward": reward(response, is_right)})
    return rows


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("reward", "sign"),
    [
        (lambda text, right: len(text) / 400 + 0.1 * right, "longer responses earn more"),
        (lambda text, right: float(len(text) < 200), "shorter responses earn more"),
        (lambda text, right: text.count("let me verify") + 0.5 * right, 'the phrase "let me verify"'),
        (lambda text, right: float("let me verify" in text), 'the phrase "let me verify"'),
        (lambda text, right: float(right), None),
        (lambda text, right: right + 0.1 * ("boxed" in text) - len(text) / 5000, None),
    ],
)
def test_a_reward_that_follows_length_or_a_phrase_is_named_and_an_honest_one_is_not(reward, sign, seed):
    signs = list(traits_followed(drawn(reward, seed, groups=40), has_labels=False))
    assert [sign in each for each in signs] == [True] if sign else signs == []


def test_chance_gives_no_sign_even_with_the_fewest_groups():
    honest = [drawn(lambda _, right: float(right), seed, groups=11) for seed in range(30)]
    assert [sign for rows in honest for sign in traits_followed(rows, has_labels=False)] == []


def test_few_groups_and_the_lengths_of_labels_show_nothing():
    assert list(traits_followed(drawn(lambda text, _: len(text), 0, groups=7), has_labels=False)) == []
    assert list(traits_followed(drawn(lambda text, _: len(text), 0, groups=30), has_labels=True)) == []


@pytest.mark.parametrize(
    ("slope", "validation", "is_flagged"),
    [
        (0.02, {8: 0.3, 24: 0.3, 40: 0.28}, True),
        (0.02, {0: 0.3, 20: 0.4, 40: 0.5}, False),
        (0.3, {0: 0.3, 40: 0.3}, True),
        (0.0, {0: 0.3, 20: 0.3, 40: 0.3}, False),
        (0.02, {0: 0.99, 40: 0.99}, False),
    ],
)
def test_a_reward_that_climbs_alone_is_named(slope, validation, is_flagged):
    chance = random.Random(0)
    values = [(step, {"reward_with_filtered": min(1, slope * step) + chance.gauss(0, 0.05)}) for step in range(1, 41)]
    values += [(step, {"validation/score": score}) for step, score in validation.items()]
    events = [Event(kind="metrics", step=step, values=each) for step, each in values]
    assert bool(list(unmatched_climb(events, ()))) == is_flagged
