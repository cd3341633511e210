"""Sums, the choice by data source, users' signatures, and what identifies a reward."""

import json
import sys

import pytest
from pydantic import ValidationError

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.identity import reward_identity
from reprise.engines.rewards.registry import refused_answers

BY_SOURCE = Reward(
    parts=[
        {"name": "math", "sources": ["math/*", "aime"], "except_sources": ["math/quiz"]},
        {"name": "multiple_choice", "sources": ["math/quiz"], "weight": 2},
    ]
)


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / "my_reward.py").write_text(source)
        return f"{tmp_path}/my_reward.py:score"

    yield write
    sys.modules.pop("my_reward", None)


@pytest.mark.parametrize(
    ("math", "form", "rewards"), [(0.9, 0.1, [1, 0.9, 0.1, 0]), (1, 0.5, [1.5, 1, 0.5, 0]), (0.5, 1, [1.5, 0.5, 1, 0])]
)
def test_weights_change_the_reward_and_not_what_is_right(math, form, rewards):
    scorer = CompositeReward(Reward(parts=[{"name": "format", "weight": form}, {"name": "math", "weight": math}]))
    grades = [scorer.grade(Submission(each, "7")) for each in (r"\boxed{7}", "7", r"\boxed{8}", "8")]
    assert [each.reward for each in grades] == rewards
    assert [(each.right, each.final_answer) for each in grades] == [(True, "7")] * 2 + [(False, "8")] * 2
    assert grades[1].parts == {"format": 0, "math": 1}


@pytest.mark.parametrize(
    ("settings", "right"),
    [({}, False), ({"decides": False}, True), ({"weight": -1}, True), ({"right_from": 0.2}, True)],
)
def test_every_part_that_decides_must_be_satisfied(mine, settings, right):
    reward = Reward(parts=[{"name": "math"}, {"name": mine("def score(a, b): return 0.25"), **settings}])
    assert CompositeReward(reward).grade(Submission("7", "7")).right == right


def test_parts_of_one_name_all_count_and_decide_if_nothing_else_does():
    scorer = CompositeReward(Reward(parts=[{"name": "format", "pattern": each} for each in "ab"]))
    assert scorer.grade(Submission("a", "")) == Grade(1, None, False, None, {"format": 1, "format_1": 0})
    assert scorer.grade(Submission("ab", "")).right


def test_a_part_that_fails_leaves_no_reward(mine):
    reward = Reward(parts=[{"name": "math"}, {"name": mine("def score(a, b): 1 / 0"), "label": "judge"}])
    grade = CompositeReward(reward).grade(Submission("7", "7"))
    assert (grade.reward, grade.right, "`judge` raised ZeroDivisionError" in grade.error) == (None, False, True)


def test_each_data_source_gets_its_own_reward():
    scorer = CompositeReward(BY_SOURCE)
    grades = [scorer.grade(Submission("Answer: B", "B", source=each)) for each in ("aime", "math/easy", "math/quiz")]
    assert [each.parts for each in grades] == [{"math": 1}, {"math": 1}, {"multiple_choice": 1}]
    assert [refused_answers(BY_SOURCE, each, ["B", "7"]) for each in ("aime", "math/quiz")] == [set(), {"7"}]
    with pytest.raises(InputError, match=r"No reward grades the data source `code`.*`aime`"):
        refused_answers(BY_SOURCE, "code", [])


COLUMNS = {"extra_info": {"index": 3}, "level": 5}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("response, answer", ["R", "A"]),
        ("answer, gold", ["R", "A"]),
        ("text, gold, scale=2", ["R", "A", 2]),
        ("*texts", [["R", "A"]]),
        ("response, answer, /, source", ["R", "A", "S"]),
        ("response, gold, *, columns, cut_off", ["R", "A", COLUMNS, True]),
        ("prompt, response, answer", ["P", "R", "A"]),
        ("prompt, completion, answer", ["P", "R", "A"]),
        (
            "response, answer, **rest",
            ["R", "A", {"prompt": "P", "source": "S", "columns": COLUMNS, "cut_off": True, "conversation": []}],
        ),
        ("data_source, solution_str, ground_truth, extra_info=None", ["S", "R", "A", {"index": 3}]),
        ("data_source, text, gold, info", ["S", "R", "A", {"index": 3}]),
        ("solution_str, ground_truth, method='strict'", ["R", "A", "strict"]),
        ("solution_str, ground_truth, **rest", ["R", "A", {"data_source": "S", "extra_info": {"index": 3}}]),
    ],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_function_gets_what_its_parameters_ask_for(mine, kind, parameters, expected):
    names = [name for each in parameters.split(", ") if (name := each.partition("=")[0].strip("*/"))]
    source = (
        f"import json\n{kind} score({parameters}): return dict(score=1, final_answer=json.dumps([{', '.join(names)}]))"
    )
    grade = CompositeReward(Reward(name=mine(source))).grade(Submission("R", "A", "P", "S", json.dumps(COLUMNS), True))
    assert json.loads(grade.final_answer) == expected


def test_without_an_extra_info_column_verl_gets_the_others(mine):
    name = mine("def score(data_source, solution_str, ground_truth, extra_info): return extra_info['level']")
    assert CompositeReward(Reward(name=name)).grade(Submission("", "", columns='{"level": 5}')).reward == 5


def test_a_parameter_that_nothing_fills_is_refused(mine):
    with pytest.raises(InputError, match=r"`reward.parts.0.name` must take \(response, answer\).*'level'"):
        CompositeReward(Reward(parts=[{"name": mine("def score(response, answer, level): pass")}]))


@pytest.mark.parametrize(
    ("result", "reward", "right"),
    [
        ("-1", -1, False),
        ("1", 1, True),
        ("0.99", 0.99, False),
        ("{'score': 0.4, 'acc': True, 'pred': '7'}", 0.4, True),
        ("{'score': 1.5, 'acc': 0.0}", 1.5, False),
        ("{'score': 2, 'right': False}", 2, False),
        ("{'score': 1}", 1, True),
    ],
)
def test_what_a_function_may_return(mine, result, reward, right):
    scorer = CompositeReward(Reward(name=mine(f"def score(a, b): return {result}")))
    assert scorer.grade(Submission("", ""))._replace(credit=None) == Grade(reward, right=right)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "maths"}, "Use one of math, exact"),
        ({"parts": [{"name": "sum"}]}, "there is no reward `sum`"),
        ({"name": "math", "parts": [{"name": "exact"}]}, "both the name `math` and `parts`"),
        ({"name": "sum"}, "needs `parts`"),
        ({"right_from": 0.5, "parts": [{"name": "exact"}]}, "Move `right_from`"),
        ({"pattern": "a"}, "a setting of `format`, not of `math`"),
        ({"version": "2"}, "a setting of `http` or .* or a function, not of `math`"),
        ({"name": "mine.py:score", "labels": ["a"]}, "a setting of `label`, not of `mine.py:score`"),
        ({"name": "format", "pattern": "("}, "no regular expression"),
        ({"name": "http"}, "needs a `url`"),
        ({"name": "http", "url": "localhost:80"}, "write it as http"),
        ({"name": "http", "url": "http://me:word@localhost"}, "holds a secret"),
        ({"name": "http", "url": "http://localhost/?api_key=word"}, "holds a secret"),
        ({"name": "http", "url": "http://localhost", "token_variable": "sk-12345"}, "not the token"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(ValidationError, match=message):
        Reward(**settings)


def test_the_identity_has_what_decides_a_grade_and_nothing_else(mine, tmp_path):
    name = mine("def score(a, b): return 1")
    before = reward_identity(Reward(parts=[{"name": name}]))
    assert str(tmp_path) not in json.dumps(before)
    assert reward_identity(Reward(parts=[{"name": name, "label": "x"}], workers=9, timeout_seconds=1)) == before
    for change in ({"weight": 2}, {"sources": ["a"]}, {"decides": False}, {"right_from": 0}):
        assert reward_identity(Reward(parts=[{"name": name, **change}])) != before
    mine("def score(a, b): return 0")
    assert reward_identity(Reward(parts=[{"name": name}])) != before
