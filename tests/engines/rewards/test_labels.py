import time

import pytest

from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.registry import refused_answers

BANK = ["balance", "bill_balance", "bill_due", "due_date"]
SPAM, CODE, NUMBERS = ["spam", "ham"], ["C", "C++", "C#", ".NET"], ["-1", "1", "2", "10"]


def grade(response, answer, labels=()):
    result = CompositeReward(Reward(name="label", labels=labels)).grade(Submission(response, answer))
    assert result.error is None and result.reward == result.right
    return result


@pytest.mark.parametrize("labels", [(), BANK])
@pytest.mark.parametrize(
    "response",
    ["bill_balance", " Bill Balance.\n", '"BILL-BALANCE".', "**bill_balance**", "__bill balance__", "`bill_balance`"],
)
def test_any_spelling_of_the_label_is_right(response, labels):
    result = grade(f"<think>bill_due?</think>{response}", "Bill_balance", labels)
    assert (result.right, result.final_answer) == (True, "Bill_balance")


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("It is balance", "balance"),
        ("bill_balance", "balance"),
        ("balance, bill_due", "balance"),
        ("<think>balance", "balance"),
        ("C++", "C"),
        ("C", "C#"),
        ("-1", "1"),
        (".1", "1"),
        ("A-", "A"),
        ("", "..."),
    ],
)
def test_without_labels_the_response_must_be_the_label_alone(response, gold):
    assert not grade(response, gold).right


@pytest.mark.parametrize(
    ("labels", "response", "named"),
    [
        (BANK, "The intent is **bill balance**.", "bill_balance"),
        (BANK, "Intent: balance\nSo, balance.", "balance"),
        (BANK, "bill_balance or balance", None),
        (BANK, "bill due date", None),
        (BANK, "card_balance", None),
        (BANK, "It is unbalanced.", None),
        (SPAM, "not spam", None),
        (SPAM, "I don\u2019t think that this is 'spam'.", None),
        (SPAM, "non-spam", None),
        (SPAM, "Spam is wrong.", None),
        (SPAM, "Not ham, but spam", None),
        (SPAM, "It is not personal. It is spam.", "spam"),
        (SPAM, "答案是spam。", "spam"),
        (["spam", "not_spam"], "This is not spam.", "not_spam"),
        (["yes", "no"], "No, it is not.", "no"),
        (CODE, "It is written in c++.", "C++"),
        (CODE, "C#", "C#"),
        (CODE, "Plain C.", "C"),
        (CODE, "It uses .net", ".NET"),
        (CODE, "C/C++", None),
        (NUMBERS, "I give it 10.", "10"),
        (NUMBERS, "Score: -1", "-1"),
        (NUMBERS, "1.2", None),
        (NUMBERS, "-2", None),
        (NUMBERS, "1 or 2", None),
        (["U.S.", "E.U."], "the u.s", "U.S."),
        (["*", "**", "***"], "**", "**"),
        (["正面", "负面"], "这条评论非常正面。", "正面"),
        (["正面", "负面"], "这不是正面的", None),
        (["正面", "负面"], "正面或负面", None),
        (["相关", "不相关"], "两者不相关", "不相关"),
    ],
)
def test_with_labels_a_sentence_must_name_exactly_one(labels, response, named):
    results = {gold: grade(response, gold, labels) for gold in labels}
    assert {each.final_answer for each in results.values()} == {named}
    assert [gold for gold, each in results.items() if each.right] == [named] * bool(named)


def test_the_gold_counts_as_a_label_and_so_does_each_alternative():
    assert grade("It is phishing.", "phishing", SPAM).right
    assert not grade("phishing or spam", "phishing", SPAM).right
    assert [grade(each, '["spam", "junk"]', SPAM).right for each in ("Junk.", "spam", "ham", "spam, junk")] == [
        *(True, True, False, False)
    ]
    assert refused_answers(Reward(name="label"), "", ["C++", " ", '[" ", "a"]', "<think>"]) == {" ", "<think>"}


def test_wrong_responses_have_a_vote_without_labels():
    assert grade("**Bill_Due**.", "balance").final_answer == grade("bill due", "balance").final_answer == "bill due"


@pytest.mark.parametrize("piece", [" ", "_", "- ", "not ", "spam ", "bill ", "*", "不"])
@pytest.mark.parametrize("labels", [(), (*SPAM, *BANK)])
def test_long_responses_are_quick(piece, labels):
    start = time.process_time()
    for size in (9000, 2_000_000):
        assert not grade("ham " + piece * (size // len(piece)) + "-", "spam", labels).right
    assert time.process_time() - start < 2


@pytest.mark.parametrize("settings", [{"name": "label", "labels": ["a", " "]}, {"name": "exact", "labels": ["a"]}])
def test_labels_that_can_have_no_effect_are_refused(settings):
    with pytest.raises(ValueError, match="Remove"):
        Reward(**settings)
