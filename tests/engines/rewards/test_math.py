from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.extraction.thinking import with_opened_thought
from reprise.engines.rewards.registry import refused_answers

MATH = CompositeReward(Reward())
QUICK = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def grade(response, answer):
    result = MATH.grade(Submission(response, answer))
    assert (result.error, result.reward) == (None, float(result.right))
    return result


def box(answer):
    return rf"So it is $\boxed{{{answer}}}$."


def short(value):
    return str(value)[:40]


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("6 + 11 = 17 books.", "17"),
        ("She has 43.", "43.0"),
        ("It costs $1,200.50", "1200.5"),
        ("He pays $2 and then $3, so $5 in all.", "5"),
        ("In 2020, 18 people came.", "18"),
        ("10-3", "3"),
        ("1. 3 + 4 = 7\n2. 7 * 2 = 14", "14"),
        ("He has 9 and twice 9\n18", "18"),
        ("It is \N{MINUS SIGN}3", "-3"),
        ("a loss of -$5", "-5"),
        (r"That is \(\$1{,}200\).", "1200"),
        ("The area is 15 cm^2.", "15"),
        (r"The area is $15 \text{ cm}^2$.", "15"),
        (r"The angle is $30^\circ$.", "30"),
        (r"So $x = \frac{3}{4}$.", "0.75"),
        ("It takes 120 minutes or 2 hours.", "2"),
        ("They earn 1.5 million a year.", "1500000"),
        ("9 * 2 = 18\n\n18", "18"),
        (r"\boxed{\frac{1}{3}} after 2 steps", r"\frac{1}{3}"),
        (r"\boxed 7 after 2 steps", "7"),
        (r"Put it in \boxed{}. It is 7", "7"),
        (r"\boxed{6}. Wait, I forgot one, so it is \boxed{7}", "7"),
        (r"\boxed{0.5} or \boxed{\frac12}", "1/2"),
        (r"\boxed{120} minutes, or 2 hours", "120"),
        (r"$x = \boxed{1}$ and $x = \boxed{-2}$", "-2, 1"),
        (r"\boxed{\boxed{7}}", "7"),
        ("Answer: 12\nThat took 3 steps.", "12"),
        ("**Final Answer:** **12**\nThat took 3 steps.", "12"),
        ("**Answer**: $12$. That took 3 steps.", "12"),
        ("Answer:\n\\[\n\\frac{1}{2}\n\\]\nThat took 3 steps.", "0.5"),
        ("The answer is 18. This took 3 steps.", "18"),
        ("Answer: negative 5", "-5"),
        ("It is 10 minus 5", "5"),
        ("Answer: 12 apples in 3 boxes", "12"),
        ("Answer: 12 (3 boxes of 4)", "12"),
        ("Answer: 3 + 9 = 12", "12"),
        ("Answer: Ana has 3 pens and buys 4 more, so she has 7.", "7"),
        (r"Answer: $2\sqrt{3}$ units in 2 steps", r"\sqrt{12}"),
        ("Answer: Evelyn", r"\text{Evelyn}"),
        ("The final answer is $7$. I hope that 1 of us is right.", "7"),
        (r"Thus the answer is $\frac{\pi}{2}$.", r"\pi/2"),
        ("<answer>\n7\n</answer> in 2 steps", "7"),
        ("#### 2. Add\nShe has 9 pens.", "9"),
        ("#### Step 1\n4 + 5\n#### Step 2\n#### Step 3\nShe has 9 pens.", "9"),
        ("#### 9\nThat is step 2.", "9"),
        (r"<think>\boxed{3}, \boxed{4}, \boxed{5}</think> 7", "7"),
        ("7", "3 + 4 = <<3+4=7>>7\n#### 7"),
        ("7", r"We add, and get $\boxed{7}$."),
    ],
    ids=short,
)
def test_finds_the_final_answer(response, answer):
    assert grade(response, answer).right


@pytest.mark.parametrize(
    "response",
    [
        "",
        "7 books, of which 6 are new",
        "It is -7",
        r"It is $2\sqrt{7}$",
        "It is 2^7",
        "#### Step 7: add\nShe has 9 pens.",
        "3 + 4 = 7\nAnswer: I do not know",
        r"\boxed{8}, after 7 steps",
        r"\boxed{7}. No, it is \boxed{8}",
        # Unfinished
        "<think>it is 7",
        r"<think>\boxed{7}",
        "<think>7</think> I do not know",
        "<think>6</think> 7 <think> or is it 7",
        r"\boxed{7",
        r"\boxed{7}, or rather \boxed{",
        # Lists
        "5, 6, 7",
        "Answer: 6 7",
        "The answer is 6, 7.",
        "The answers are 6 and 7",
        "It is one of:\n1. 5\n2. 6\n3. 7",
        "It is 6, not 7.",
        "It is one of 4 5 6 7",
        "Some of these:\n5\n6\n7",
        "It is 6 or 7.",
        "It is 6 pens or maybe 7 pens.",
        "12 55 7",
        "55 7",
        "Answer: 7 or 8",
        "Answer: 6 or 7",
        "Answer: 7, 8",
        "Answer: 7 pens, 8 pens, 9 pens",
        "Answer: 7 dollars and 50 cents",
        "Answer: 7 hours 30 minutes",
        "Answer: 7 out of 9",
        "Answer: 7 times 10^3",
        "Answer: negative 7",
        "The answer is 7 or 8.",
        "The answer is 5. The answer is 6. The answer is 7.",
        "Answer: 7 pens or 8 pens",
        "Answer: 7 (or 8)",
        "Answer: 7, maybe 8",
        "Answer: either 6 or 7",
        "Answer: 6\nAnswer: 7",
        "#### 6\n#### 7",
        r"\boxed{6, 7}",
        r"\boxed{7 or 8}",
        r"\boxed{7 \text{ or } 8}",
        r"\boxed{7 \text{ or more}}",
        r"\boxed{x = 6 \text{ or } x = 7}",
        r"\boxed{3 4}",
        r"\boxed{\pm 7}",
        r"\boxed{6} \boxed{7}",
        r"\boxed{7} \boxed{6} \boxed{7}",
        r"$\boxed{7}$ or 8",
        r"It is \boxed{6}, or it could be \boxed{7}",
        r"Try \boxed{5}. Then there is \boxed{6}. Then there is \boxed{7}.",
        "1" + "0" * 10_000 + "7",
    ],
    ids=short,
)
def test_earns_nothing(response):
    assert not grade(response, "7").right


EQUAL = [
    (
        "25",
        "025",
        "25.00",
        "+25",
        r"\mathbf{25}",
        r"\text{25}",
        "x = 25",
        "5^2",
        r"\sqrt{625}",
        "50/2",
        r"25^{\text{th}}",
    ),
    (
        "1200",
        "1,200",
        "1{,}200",
        r"1,\!200",
        r"1\,200",
        "1 200",
        r"\$1,200",
        "1.2e3",
        r"1.2 \times 10^3",
        "1.2 thousand",
    ),
    ("18", "18 dollars", r"x = \$18 \text{ a day}", "18 red apples", r"18\,\mathrm{km/h}", "18cm", r"18^\circ", "€18"),
    ("3/2", "1.5", r"\frac32", r"\dfrac{6}{4}", r"1\frac{1}{2}", "1 1/2", "1½", r"\frac{3}{2}\text{ cups}"),
    ("-1/3", r"-\frac{1}{3}", r"\frac{-1}{3}", r"-0.\overline{3}"),
    (r"2\sqrt{3}", r"\sqrt{12}", "2√3", "2*sqrt(3)", r"\frac{6}{\sqrt3}", r"2\sqrt{3} \text{ cm}"),
    (r"\frac{\pi}{2}", "pi/2", "0.5π"),
    ("6", "2(3)", "3!"),
    ("x^2+2x+1", "(x+1)^2", "1 + 2x + x**2"),
    ("6-5i", "-5i + 6"),
    (r"\{1, 2\}", "2, 1", r"\left\{2,1\right\}", r"1 \text{ and } 2"),
    (r"1 \pm \sqrt{2}", r"1-\sqrt2, 1+\sqrt2"),
    ("(3, 4]", r"\left(3,\frac{8}{2}\right]", r"x \in (3, 4]"),
    (r"(-\infty, 2) \cup (3, \infty)", "(3,∞) \N{UNION} (-∞,2)"),
    ("(4, 2, 0.5)", r"\left( 4,2,\frac12 \right)"),
    (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", r"\begin{bmatrix}0.5\\2\end{bmatrix}"),
    (r"\text{east}", "East", r"\textbf{EAST}"),
    (r"\text{(C)}", "C", "(C)"),
]


@pytest.mark.parametrize("forms", EQUAL, ids=lambda forms: forms[0])
def test_equal_forms_are_right_and_vote_together_even_when_wrong(forms):
    for form in forms[1:]:
        assert grade(box(form), forms[0]).right, form
        assert grade(box(forms[0]), form).right, form
    assert len({grade(box(form), "99").final_answer for form in forms}) == 1


def test_different_answers_are_wrong_and_vote_apart():
    answers = [forms[0] for forms in EQUAL]
    assert len({grade(box(answer), "99").final_answer for answer in answers} - {None}) == len(answers)
    for answer in answers:
        assert [gold for gold in answers if grade(box(answer), gold).right] == [answer]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("2/3", "0.6666666667", True),
        ("1/3", "0.333333", True),
        (r"\sqrt{2}", "1.414214", True),
        ("0.3", "0.30000000000000004", True),
        (r"50\%", "50", True),
        (r"50\%", "0.5", True),
        ("5 cm", r"5 \text{ centimetres}", True),
        ("x > 3", r"(3, \infty)", True),
        ("y = 2x + 3", "2x - y + 3 = 0", True),
        ("52_8", "52_{8}", True),
        ("9^{9^{9^9}}", "9^{9^{9^{9}}}", True),
        ("250", "025", False),
        ("0.67", "0.6666666667", False),
        (r"\pi", "3.14", False),
        ("1", "0.9999999", False),
        ("10000000001", "10000000000", False),
        ("2^{100}", str(2**100 + 1), False),
        ("0.0000001", r"2 \times 10^{-7}", False),
        ("0.0000672", "0.000067", False),
        (r"50\%", r"0.5\%", False),
        ("5 cm", "5 m", False),
        (r"5 \text{ million}", "5", False),
        ("2m", "2", False),
        ("2 x", "2", False),
        ("2 pi", "2", False),
        (r"2\mathrm{i}", "2", False),
        ("(3, 4]", "(3, 4)", False),
        ("(4, 2)", "(2, 4)", False),
        ("x = 1", "y = 1", False),
        ("x > 3", "3", False),
        (r"x \ne 3", "3", False),
        ("52_8", "52_9", False),
        ("east", "seat", False),
        ("ABC", "ACB", False),
        ("2:15", "4:30", False),
        ("4:30", r"4:30 \text{ p.m.}", True),
        ("4:30 am", "4:30 pm", False),
        ("2θ", "2", False),
        ("3万", "3", False),
        (r"\{1,2\}", "(1,2)", False),
        ("1/0", "1", False),
        ("9^9^9^9", "9", False),
        ("9^{9^{9^9}}", "9", False),
        ("(10^{9})!", r"\pi", False),
    ],
)
def test_what_counts_as_the_same(one, other, same):
    assert (grade(box(one), other).right, grade(box(other), one).right) == (same, same)


@QUICK
@given(st.integers(-(10**12), 10**12), st.integers(1, 999), st.integers(1, 9), st.integers(-1, 1))
def test_numbers_compare_as_pythons_fractions_do(top, bottom, factor, error):
    gold, said = Fraction(top, bottom), Fraction(top * factor + error, bottom * factor)
    written = rf"\frac{{{top * factor + error:,}}}{{{bottom * factor}}}"
    for response in (box(written), f"Answer: {written}", f"I get {said}."):
        result = grade(response, str(gold))
        assert (result.right, Fraction(result.final_answer)) == (said == gold, said)


PIECES = [
    *"0127.,-/^_{}()[]$%=!x \n\\",
    r"\boxed{",
    r"\frac",
    r"\text{",
    r"\sqrt",
    " or ",
    "Answer:",
    "####",
    "<think>",
]
NONSENSE = st.lists(st.sampled_from(PIECES), max_size=9).map("".join)


@QUICK
@given(NONSENSE, NONSENSE)
def test_nonsense_is_no_error_and_the_check_foresees_what_is_refused(response, answer):
    grade(response, "7")
    grade(box(response), "x+1")
    if not refused_answers(Reward(), "", [answer]) and "boxed" not in answer and "####" not in answer:
        assert grade(box(answer + " "), answer).right


def test_golds_that_cannot_be_given():
    sound = ["025", "-1.5", r"\frac12", r"\text{east}", "9^{9^{9^9}}", "12:30 pm", "Add them.\n#### 7"]
    unsound = [
        "",
        " ",
        r"\frac{1}{2",
        "7}",
        "<think>7",
        "7" * 2000,
        "2 + 3 = 5. So it is 5.",
        "We add the two numbers and then see. " * 4,
    ]
    assert refused_answers(Reward(), "any", sound + unsound) == set(unsound)
    assert not any(grade(box(answer), answer).right for answer in unsound if answer != "7}")


def test_a_thought_that_the_template_opened_must_be_closed_too():
    responses = [with_opened_thought("assistant\n<think>\n", each) for each in ("so 7", "so</think> 7")]
    assert [grade(response, "7").right for response in responses] == [False, True]


@pytest.mark.parametrize(("when", "expected"), [("unless_cut_off", [1, 0]), ("never", [0, 0])])
def test_the_last_number_can_be_ruled_out(when, expected):
    scorer = CompositeReward(Reward(last_number=when))
    assert [scorer.grade(Submission("so 7", "7", cut_off=each)).reward for each in (False, True)] == expected
    assert scorer.grade(Submission("Answer: 7\nAnd", "7", cut_off=True)).right
