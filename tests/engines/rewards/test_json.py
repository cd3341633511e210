import json
import time

import pytest

from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.registry import refused_answers

GOLD = '{"name": "a}b", "size": 3, "more": {"new": true, "tags": ["x"]}}'


def grade(response, answer=GOLD):
    result = CompositeReward(Reward(name="json")).grade(Submission(response, answer))
    assert result.error is None and result.right == (result.reward == 1)
    return result


@pytest.mark.parametrize(
    ("response", "score"),
    [
        (f"Here it is [1], as {{asked}}:\n```json\n{GOLD}\n```\nDone.", 1),
        (f'<think>{{"size": 1}}</think>{GOLD}', 1),
        (f"<think>{GOLD}", 0),
        (GOLD.replace("true", "1"), 3 / 4),
        (GOLD.replace("3", '"3"'), 3 / 4),
        (GOLD.replace('"size": 3, ', ""), 3 / 4),
        (GOLD.replace('"size"', '"extra": null, "size"'), 4 / 5),
        (GOLD.replace('"x"', '"x", "y"'), 4 / 5),
        (GOLD.replace('"size"', '"size": 2, "size"'), 0),
        (f'{{"size": 2}} or {GOLD}', 0),
        (f'{GOLD} or {{"size": ', 0),
        (f"[{GOLD}]", 0),
        (f'{{"result": {GOLD}', 0),
        ("{}", 0),
        ("", 0),
    ],
)
def test_the_score_is_the_share_of_fields_that_are_right(response, score):
    assert grade(response).reward == score


def test_key_order_and_the_form_of_a_number_do_not_matter():
    assert grade('{"more":{"tags":["x"],"new":true},"size":3.0,"name":"a}b"}') == grade(GOLD)
    assert grade(GOLD).right


def test_a_list_is_one_answer_unless_its_strings_are_json():
    several = json.dumps(['{"a": 1, "b": 2}', '{"a": 3, "b": 4}'])
    assert [grade(each, several).reward for each in ('{"b": 4, "a": 3}', '{"a": 1, "b": 4}')] == [1, 0.5]
    assert [grade(each, '["a", "b"]').reward for each in ('It is ["a","b"].', '["a"]', "a")] == [1, 0.5, 0]
    sound, unsound = [GOLD, several, "[1, 2]", '["a"]', "{}"], ["Paris", "3", "{'a': 1}", "{} {}"]
    assert refused_answers(Reward(name="json"), "", sound + unsound) == set(unsound)
    assert all(grade(each, each).right for each in sound if each != several)


@pytest.mark.parametrize(
    "response",
    [
        '{"a":' * 30_000,
        '{"a":' * 900 + "1" + "}" * 900,
        "{ " * 90_000,
        '{"size": 1e999999999}',
        '{"size": ' + "9" * 99_000 + "}",
        '{"a": "\\ud800"}',
        "{}" * 2_000_000,
    ],
    ids=range(7),
)
def test_hostile_responses_score_nothing_quickly(response):
    start = time.process_time()
    assert grade(response).reward == 0 and time.process_time() - start < 2
