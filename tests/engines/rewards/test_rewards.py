import pytest

from reprise.engines.rewards import find_reward, grade


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("6 + 11 = 17 books.", "17", True),
        ("17 books, of which 6 are new", "17", False),
        ("She has 43.", "43.0", True),
        ("It costs $1,200.50", "1200.5", True),
        ("1200", "1,200", True),
        ("3,4,5", "5", True),
        ("25", "025", True),
        ("250", "025", False),
        ("10-3", "3", True),
        ("It is -3", "3", False),
        ("It is \N{MINUS SIGN}3", "-3", True),
        ("a loss of -$5", "-5", True),
        ("2/3", "0.6666666667", True),
        ("0.67", "0.6666666667", False),
        ("10000000001", "10000000000", False),
        (".5", "1/2", True),
        ("0.00001", "1e-05", True),
        (r"\boxed{\frac{1}{3}} after 2 steps", r"\frac{1}{3}", True),
        (r"\boxed{x + 1}", "x+1", True),
        (r"\boxed{x + 2}", "x+1", False),
        (r"\boxed{2\sqrt{3}}", "3", False),
        (r"\boxed{x = \$18 \text{ a day}}", "18", True),
        ("Answer: 12\nThat took 3 steps.", "12", True),
        ("Answer: 12 apples in 3 boxes", "12", True),
        ("Answer: 3 + 9 = 12", "12", True),
        ("#### Step 2: add\nShe has 9 pens.", "2", False),
        ("#### 2. Add\nShe has 9 pens.", "9", True),
        ("#### 9\nThat is step 2.", "9", True),
        ("Answer: Ana has 3 pens and buys 4 more, so she has 7.", "7", True),
        (r"\boxed{7 red apples}", "7", True),
        (r"\boxed{\mathbf{7}}", "7", True),
        (r"\boxed{7 or 8}", "7", False),
        ("<think>7</think> I do not know", "7", False),
        ("<think>it is 7", "7", False),
        ("", "0", False),
        ("1/0", "1", False),
        ("9" * 10_000, "9", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_math(response, answer, right):
    assert find_reward("math")(response, answer) == right


def test_a_thought_that_the_template_opened_must_be_closed_too():
    math = find_reward("math")
    assert [grade(math, "assistant\n<think>\n", response, "7") for response in ("so 7", "so</think> 7")] == [0, 1]


def test_exact():
    exact = find_reward("exact")
    assert [exact(response, "025") for response in (" 025\n", "25", "It is 025")] == [1, 0, 0]
