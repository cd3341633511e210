"""A response that ran out of tokens earns nothing, unless it has stated its answer."""

import pytest

from reprise.artifacts.recipe.sections.reward import BUILT_IN, Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward

# For each reward: its settings, the gold, responses that earn only if they are whole, and ones that earn in any case.
CASES = [
    (
        {"name": "math"},
        "12",
        ["5 + 7 = 12", "She has 12 pens. Then", "Answer: 12", "Answer: 12.", "The answer is 12", "#### 12", "答案是12"],
        ["Answer: 12\nTo che"],
    ),
    (
        {"name": "math"},
        "12",
        ["Answer: 5 + 7 = 12. Next we", "Answer: She has 12 pens. Then", "Answer: 12 pens and"],
        [r"\boxed{12}", r"\boxed{12}. To che", "<answer>12</answer>", "答案是12。验", "#### 12\n"],
    ),
    (
        {"name": "math"},
        "12",
        ["<answer>12"],
        ["The answer is 12. The answer is 12", "Answer: 12, because the", '{"answer": "12", "why": "be'],
    ),
    ({"name": "math"}, "1", ["Answer:\n1. Add them.\nThen"], ["Answer:\n1\nThen"]),
    ({"name": "math"}, "x+1", ["So we have $x+1$ and", "Answer: x+1"], ["The answer is $x+1$. To che"]),
    (
        {"name": "multiple_choice"},
        "B",
        ["B", "B. Paris is", "Look at (B) and", "Answer: B", "故选B"],
        ["Answer: B\nSince", r"\boxed{B} sin", "The answer is B. It", "B\n\nParis is", "故选B。因", '{"answer": "B"'],
    ),
    ({"name": "exact"}, "12", ["12"], []),
    ({"name": "f1"}, "Paris", ["Paris", "It may be Paris or"], []),
    ({"name": "label"}, "spam", ["spam"], []),
    (
        {"name": "label", "labels": ["spam", "ham"]},
        "spam",
        ["spam", "It has words that spam has. Still", "Label: spam"],
        ["Spam\nIt has", "**Label:** spam. It", "The category is spam, because it"],
    ),
    ({"name": "json"}, '{"a": 1}', [], ['{"a": 1} is what I']),
    ({"name": "format"}, "", ["Answer: 1"], ["Answer: 1\nTo", r"\boxed{1} and"]),
    ({"name": "format", "pattern": r"\b7$"}, "", ["so 7"], []),
    ({"name": "format", "pattern": "<a>.*</a>"}, "", [], ["<a>7</a> and"]),
]


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in ("http", "judge", "reward_model")])
@pytest.mark.parametrize("gold", ["12", "B", "Paris"])
def test_no_reward_pays_for_a_bare_gold_that_is_cut_off(name, gold):
    grade = CompositeReward(Reward(name=name)).grade(Submission(gold, gold, cut_off=True))
    assert not grade.reward, "the model might have gone on, so return 0 if `submission.cut_off`"


@pytest.mark.parametrize(("settings", "gold", "unfinished", "stated"), CASES, ids=[case[0]["name"] for case in CASES])
def test_only_a_stated_answer_earns(settings, gold, unfinished, stated):
    scorer = CompositeReward(Reward(**settings))

    def earning(cut_off):
        return [each for each in unfinished + stated if scorer.grade(Submission(each, gold, cut_off=cut_off)).reward]

    assert (earning(cut_off=False), earning(cut_off=True)) == (unfinished + stated, stated)


@pytest.mark.parametrize(
    ("name", "gold", "response"),
    [
        ("math", "12", "Answer: 12\nNo, I slipped.\nAnswer: 3"),
        ("multiple_choice", "B", "Answer: B\nNo, I slipped.\nAnswer: C"),
        ("json", '{"a": 1}', '{"b": {"a": 1}, "c'),
    ],
)
def test_an_answer_that_is_being_replaced_or_is_only_a_part_earns_nothing(name, gold, response):
    assert CompositeReward(Reward(name=name)).grade(Submission(response, gold, cut_off=True)).reward == 0


def test_in_a_sum_the_form_alone_earns_nothing_and_a_penalty_stays():
    thinks, swears = {"name": "format", "pattern": "</think>"}, {"name": "format", "pattern": "darn$", "weight": -4}
    scorer = CompositeReward(Reward(parts=[{"name": "math", "weight": 2}, thinks, swears]))
    responses = ["</think> so 12", r"</think> \boxed{3} and", r"</think> \boxed{12} and", "</think> darn"]
    assert [scorer.grade(Submission(each, "12", cut_off=True)).reward for each in responses] == [0, 1, 3, -4]
