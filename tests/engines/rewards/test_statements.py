"""What a sentence gives as its answer, and what it only mentions, supposes or rules out."""

import pytest

from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from tests.engines.rewards.test_choices import pick
from tests.engines.rewards.test_math import MATH, box, grade
from tests.engines.rewards.test_math_notation import full_width


def written(text):
    return text if text.isascii() else full_width(text)


@pytest.mark.parametrize(
    ("response", "taken"),
    [
        ("答:4小时行驶360千米。", "360"),
        ("答:4天读36页。", "36"),
        ("答:6天后,还剩36个。", "36"),
        ("答:4个人3天一共需要36元。", "36"),
        (r"答:4天修了$\frac{1}{3}$。", "1/3"),
        ("答:4和9的最小公倍数是36。", "36"),
        ("答:36个,比乙多4个。", "36"),
        ("答:60分以上的有36人。", "36"),
        ("答:4个人需要36元或37元。", "{36, 37}"),
        ("答:4个人需要2小时30分。", "{2, 30}"),
        ("Step 3:36 pears", "36"),
        ("步骤3:36个", "36"),
        ("In step 3 the ratio is 3:36", "1/12"),
    ],
)
def test_the_number_that_a_sentence_gives(response, taken):
    assert grade(written(response), "36").final_answer == taken


@pytest.mark.parametrize(
    "response",
    [
        "答案是5或者是6。",
        "答案为5,或者为6。",
        "答案是5,也可以是6。",
        "要么是5,要么是6。",
        "要么5个,要么6个。",
        "答案不为6",
        "答案不可能是6。",
        "结果不会是$6$。",
        "结果不应该等于6。",
        "答案不是5或6。",
        "答案是6以上",
        "答:6米以下。",
        "答案是$6$以内。",
        "答案是大于6的数。",
        "It cannot be 6.",
        "The answer isn't 6.",
        "The answer is 6 or more.",
    ],
)
def test_a_hedge_a_denial_or_a_bound_earns_nothing(response):
    assert not any(grade(written(response), gold).right for gold in "56")


@pytest.mark.parametrize(
    ("prompt", "gold", "response", "right"),
    [
        ("收入是多少万元?", "85", box(r"85\text{万元}"), True),
        ("收入是多少万元?", "85", "答:收入是85万元。", True),
        ("收入是多少万元?", "85", box("85"), True),
        ("收入是多少万元?", "85万", box("85"), True),
        ("人口为____亿。", "1.4", "答案是1.4亿。", True),
        ("求产量(单位:万吨)。", "7", box("7万吨"), True),
        ("", "85万元", box("85"), True),
        ("", r"2.5\text{亿人}", box("2.5"), True),
        ("", "85万元", box("850000"), True),
        ("", "85万元", box("85元"), False),
        ("", "85万元", box("85亿元"), False),
        ("收入是多少万元?", "85", box("85亿元"), False),
        ("收入是多少万元?", "85", box("850000"), False),
        ("成本是3万元,每件多少元?", "85", box("85万元"), False),
    ],
)
def test_a_scale_that_is_the_problems_unit(prompt, gold, response, right):
    assert MATH.grade(Submission(written(response), gold, written(prompt))).right == right


@pytest.mark.parametrize(
    ("prompt", "equation", "value", "right"),
    [
        ("Find p+q.", "p+q=17", "17", True),
        ("求$2x + y$的值。", "2x+y=17", "17", True),
        ("Find $x^{2}+y^{2}$.", "x^2+y^2=17", "17", True),
        ("", r"\cos 2\theta=\frac{7}{25}", r"\frac{7}{25}", True),
        (r"Find $\tan(2x)$.", r"\tan 2x=\sqrt{3}", r"\sqrt{3}", True),
        ("", r"\frac{dy}{dx}=5", "5", True),
        ("", r"\frac{d^2y}{dx^2}=6x", "6x", True),
        ("", r"\int_0^2 x^3\,dx=4", "4", True),
        ("", "2x+y=17", "17", False),
        ("", r"\ln(2xy)=1", "1", False),
        ("", r"\sin 2x+y=1", "1", False),
        ("A line is parallel to $2x + y = 3$. Find it.", "2x+y=17", "17", False),
        (r"It has the focus of $\frac{y^2}{4}+x^2=1$.", "y^2=8x", "8x", False),
        ("Find the equation of the line on which $2x+y$ is largest.", "2x+y=17", "17", False),
    ],
)
def test_an_equation_stands_for_its_value_only_if_it_names_a_quantity(prompt, equation, value, right):
    for response, gold in ((box(value), equation), (f"So it is ${value}$.", equation), (box(equation), value)):
        assert MATH.grade(Submission(response, gold, prompt)).right == right, response
    assert MATH.grade(Submission(box(equation), equation, prompt)).right


def test_equations_without_a_real_solution_are_not_all_the_same():
    same = {"x^2+5=0": False, "x^2+x+1=0": False, "2x^2+6=0": True, "x^2=-3": True}
    assert {each: grade(box(each), "x^2+3=0").right for each in same} == same
    assert len({grade(box(each), "x^2+3=0").final_answer for each in same}) == 3


@pytest.mark.parametrize(
    ("response", "picked"),
    [
        ("我不觉得答案是B。", None),
        ("I do not believe the answer is B.", None),
        ("The answer is B, but that is wrong.", None),
        ("有些同学认为答案是B,但这是错的。正确的是D。", "D"),
        ("One might think the answer is B, but it is actually D.", "D"),
        ("我认为答案是B。", "B"),
        ("If x is 2 then the answer is B.", "B"),
        ("Answer: B\nA tempting answer is D.", "B"),
        ("Answer: B\nA popular choice is D, but it is incorrect.", "B"),
        ("The answer is B. The other choice is D, which does not fit.", "B"),
        ("The answer is B, which is false.", "B"),
        ("The answer is B, not C or D.", "B"),
        ("Answer: B (not A, C or D)", "B"),
        ("答案是B,而不是C或D。", "B"),
        ("答案是B,因为C或D都不对。", "B"),
        ("The answer is B, not C, or maybe D.", None),
        ("答案:B不可再生", "B"),
        ("答案:B不对称", "B"),
        ("B不可能是正确答案。", None),
        ("The answer is certainly B.", "B"),
        ("The answer is definitely not B.", None),
    ],
)
def test_the_option_that_a_sentence_picks(response, picked):
    assert pick(response) == picked


LABELS = {"name": "label", "labels": ["spam", "ham"]}


@pytest.mark.parametrize(
    ("settings", "golds", "unstated", "stated"),
    [
        (
            {"name": "math"},
            ("24", "25", "x+1"),
            [
                "Let us see if the answer is 24. That gives 23, so no. Try",
                "Assume the final answer is 24. Then",
                "Maybe the answer is 24. Let us",
                "假设答案是24,那么代入得到72,不符合。再",
                "Answer: 24 cows are milked each day. He sells 3, so",
                "Answer:\n24 pens sit inside one box.\nNext",
                "答:24个人每人3个,先算总数。然后",
                "Answer: First, we expand $x+1$. Then",
                "Answer: Okay, so we expand $x+1$. Then",
                "The answer is not obvious. Let us",
            ],
            [
                "Answer: 24 square feet. To che",
                "If so, the answer is 24. To che",
                "The answer is 24 pens in the red box. To che",
                "Answer: 24, as we have seen. To che",
                "答:24平方厘米。验",
                "Answer: $x+1$\nTo che",
                r"\boxed{24} and",
            ],
        ),
        (
            {"name": "multiple_choice"},
            ("B", "C"),
            ["Assume the answer is B. Then", "Perhaps the answer is B. Let", "假设答案是B,那么矛盾。再", "Answer: B"],
            ["Answer: B\nSince", "故选B。因"],
        ),
        (
            LABELS,
            ("spam", "ham"),
            ["It looks like spam. Still", "Suppose the label is spam. Then"],
            ["Label: spam\nIt"],
        ),
        ({"name": "label"}, ("spam", "ham"), ["spam"], []),
        ({"name": "json"}, ('{"a": 1}', '{"a": 2}'), ['{"a": 1', '{"b": {"a": 1}, "c'], ['{"a": 1} is']),
        ({"name": "exact"}, ("24", "25"), ["24"], []),
    ],
)
def test_a_cut_off_response_has_a_final_answer_only_if_it_stated_one(settings, golds, unstated, stated):
    scorer = CompositeReward(Reward(**settings))
    for gold in golds:
        grades = {each: scorer.grade(Submission(written(each), gold, cut_off=True)) for each in unstated + stated}
        assert [each for each, result in grades.items() if result.final_answer is not None] == stated, gold
        assert not any(grades[each].reward for each in unstated)
