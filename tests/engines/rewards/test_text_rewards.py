import pytest

from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.registry import refused_answers


def grade(response, answer="", **settings):
    result = CompositeReward(Reward(**settings)).grade(Submission(response, answer))
    assert result.error is None
    return result


def test_exact():
    responses = (" 025\n", "<think>25</think>025", "25", "It is 025", "<think>025")
    assert [grade(response, "025", name="exact").reward for response in responses] == [1, 1, 0, 0, 0]
    assert refused_answers(Reward(name="exact"), "", ["a b", " ", "<think>a"]) == {" ", "<think>a"}


@pytest.mark.parametrize(
    ("response", "pick"),
    [
        ("B", "B"),
        ("(b).", "B"),
        ("B. Paris", "B"),
        ("A is too small, and C too large.\n\n**B**", "B"),
        (r"Not (A). \boxed{\text{(B) Paris}}", "B"),
        ("A. is wrong\nB. fits\nAnswer: B", "B"),
        ("**Answer:** Option B, because A is too small", "B"),
        ("I think the answer is (B) Paris.", "B"),
        ("The correct option is A because it fits.", "A"),
        ("Answer: B, I think", "B"),
        ("It must be (B), surely.", "B"),
        ("<think>Answer: A</think>Answer: B", "B"),
        ("Answer: A\nNo, that was a slip.\nAnswer: B", "B"),
        ("A cat sat on it.", None),
        ("I do not know.", None),
        ("Answer: Berlin", None),
        ("Answer: Z", None),
        ("<think>Answer: B", None),
        ("Answer: A or B", None),
        ("Answer: B, C", None),
        ("Answer: (B) Paris or (C) Rome", None),
        ("Answer: A B C D", None),
        ("A\nB", None),
        ("A. Rome\nB. Paris", None),
        (r"\boxed{A} \boxed{B}", None),
        ("", None),
    ],
)
def test_multiple_choice(response, pick):
    result = grade(response, "(B)", name="multiple_choice")
    assert (result.final_answer, result.reward) == (pick, float(pick == "B"))


def test_a_right_answer_must_be_one_of_the_labels():
    answers = ["A", "(d)", "E", "2", "Paris", ""]
    assert refused_answers(Reward(name="multiple_choice", choices="ABCD"), "", answers) == {"E", "2", "Paris", ""}
    assert grade("Answer: 2", "2", name="multiple_choice", choices="1234").right


def test_format_wants_one_marked_answer_after_the_thought():
    good = [r"\boxed{1}", "<think>a</think>Answer: no", "#### 1", "<answer>1</answer>"]
    bad = ["1", r"<think>\boxed{1}", r"\boxed{1", r"\boxed{}", r"\boxed{1}, \boxed{2}", "#### Step 1", "Answer:"]
    assert [each for each in good + bad if grade(each, name="format").reward] == good


def test_format_with_a_pattern_sees_the_thought_too():
    responses = ("<think>a\nb</think> 1", "1", "a <think>b</think> 1")
    assert [grade(each, name="format", pattern="^<think>.+</think>").reward for each in responses] == [1, 0, 0]


@pytest.mark.parametrize(
    "response", ["Option A is wrong. Option C is right.", "(A) is wrong, so C", "B is incorrect. C is correct."]
)
def test_an_option_that_is_rejected_is_not_picked(response):
    assert CompositeReward(Reward(name="multiple_choice")).grade(Submission(response, "A")).final_answer == "C"


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("The Eiffel Tower!", "eiffel tower", 1),
        ("<think>tower</think>in Paris, France", "Paris", 0.5),
        ("paris paris paris", "Paris", 0.5),
        ("北京市。", "北京", 0.8),
        ("city light", '["Paris", "City of Light"]', 0.8),
        ("a", "A", 1),
        ("", "the", 0),
        ("<think>Paris", "Paris", 0),
    ],
)
def test_f1(response, answer, score):
    result = grade(response, answer, name="f1")
    assert (result.reward, result.right) == (score, score == 1)


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        ("exact", '["Paris", "City of Light"]', ["Paris", "City of Light"], ["Rome", "Paris, City of Light"]),
        ("multiple_choice", '["A", "(C)"]', ["A", "Answer: C"], ["B", "Answer: A or C"]),
        ("math", '["1/2", "7"]', [r"\boxed{0.5}", "It is 7."], ["8", r"\boxed{7} \boxed{1/2}"]),
        ("math", "[1, 2]", [r"\boxed{[1, 2]}"], [r"\boxed{1}", r"\boxed{2}"]),
    ],
)
def test_any_of_several_right_answers_is_accepted(name, answer, right, wrong):
    assert [each for each in right + wrong if grade(each, answer, name=name).right] == right
    assert not refused_answers(Reward(name=name), "", [answer])


def test_several_answers_are_refused_only_if_all_are():
    assert refused_answers(Reward(name="multiple_choice"), "", ['["A", "Rome"]', '["Rome"]']) == {'["Rome"]'}
