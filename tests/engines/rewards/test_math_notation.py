"""Answers that look alike and differ, and answers that look different and are the same."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise.engines.rewards.base import Submission
from tests.engines.rewards.test_math import MATH, QUICK, box, grade, short

CURVES = [
    ("3x-4y+1=0", "0", "3x+1=4y"),
    ("y^2=8x", "8x", "y^2-8x=0"),
    ("(x-1)^2+(y+2)^2=9", "9", "x^2-2x+y^2+4y=4"),
    (r"\frac{y^2}{16}-x^2=1", "1", "y^2-16x^2=16"),
    ("x y=12", "12", "xy-12=0"),
    ("2a+b=6", "6", "b=6-2a"),
    ("0=x-2y", "0", "x=2y"),
    ("x+y=3 或 x-y=1", "3, 1", "x-y=1, x+y=3"),
]


@pytest.mark.parametrize(("gold", "right_side", "rearranged"), CURVES)
def test_an_equation_is_not_its_right_side(gold, right_side, rearranged):
    for response in (box(right_side), f"Answer: {right_side}", f"No idea. Part {right_side}", box(f"k={right_side}")):
        assert not grade(response, gold).right, response
    assert grade(box(rearranged), gold).right
    assert grade(f"Answer: ${gold}$", gold).right


@pytest.mark.parametrize(
    "gold", ["k=6", "a_{10}=6", "f(2)=6", "AB=6", "|AB|=6", r"\angle A=6^\circ", r"S_{\triangle ABC}=6", "2+4=6"]
)
def test_a_value_with_a_name_is_that_value(gold):
    assert grade(box("6"), gold).right
    assert grade(box(gold), "6").right


def test_a_curve_is_no_number_unless_the_prompt_asks_for_its_left_side():
    assert grade(box("m+n=13"), "13").right
    asked = {"": False, "Find $x^2 + y^2$.": True, "Where does $x^2+y^2-x=0$ end?": False}
    assert {each: MATH.grade(Submission(box("x^2+y^2=13"), "13", each)).right for each in asked} == asked
    assert not grade(r"\boxed{x-y=0} or \boxed{x+y=0}", "x+y=0").right


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (r"6.6\times10^{-34}", r"6.7\cdot 10^{-34}"),
        (r"1.6\times10^{-19}\text{ C}", "0"),
        ("2^{-80}", "2^{-81}"),
        (r"\frac{1}{50!}", r"\frac{2}{50!}"),
        (r"1-\frac{1}{2^{99}}", r"1-\frac{1}{2^{100}}"),
        ("e^{-60}", "e^{-61}"),
        ("e^{-60}", "0"),
        (r"\frac{\pi}{10^{30}}", r"\frac{\sqrt{10}}{10^{30}}"),
        ("(0.0000001, 1)", "(0.0000002, 1)"),
        ("(1, 10^{-20}, 10^{-21})", "(1, 10^{-21}, 10^{-20})"),
        (r"\{1, 3^{-50}\}", r"\{1, 3^{-51}\}"),
        ("x=5^{-40}", "x=5^{-41}"),
        ("x>5^{-40}", "x>5^{-41}"),
        (r"\begin{pmatrix}0.0000001\\1\end{pmatrix}", r"\begin{pmatrix}0.0000003\\1\end{pmatrix}"),
        ("1:2:4", "1:4:2"),
        ("3:4:5", "6:4:10"),
        ("1:2:3", r"\frac{1}{6}"),
        ("1:2:3", "1:6"),
        ("1:2:3", "(1, 2, 3)"),
        ("0:1:2", "0:2:3"),
        (r"\{x|1<x<3\}", "[1,3)"),
        (r"\{x|1<x<3\}", r"\{1,3\}"),
        ("1<x<3", "1, 3"),
        (r"\{x|x<1 \text{ or } x>3\}", "(1,3)"),
        ("x>1 and x<3", "x>1 or x<3"),
        (r"\{x\in Z|0<x<3\}", "(0,3)"),
        ("exp(2)", "2e"),
        ("sqrt(2+7)", "sqrt(2)+7"),
        ("2 + 3.0i", "2 - 3i"),
        ("5米", "5厘米"),
        ("2亿", "2万"),
        (r"4\text{万元}", "4元"),
        ("8以上", "8"),
        ("三分之二", r"\frac{3}{2}"),
    ],
)
def test_different(one, other):
    assert not grade(box(one), other).right
    assert not grade(box(other), one).right


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (r"6.6\times10^{-34}", "66e-35"),
        (r"6.6\times10^{-34}", "6.6\N{MULTIPLICATION SIGN}10⁻³⁴"),
        (r"6.6\times10^{-34}", r"6.6*10^-34 \text{ J s}"),
        ("2^{-80}", r"\frac{1}{4^{40}}"),
        (r"\frac{50}{50!}", r"\frac{1}{49!}"),
        ("e^{-60}", r"\frac{1}{e^{60}}"),
        (r"\frac{\sqrt{8}}{10^{30}}", r"2\sqrt{2}\cdot10^{-30}"),
        (r"(\frac13, 1)", "(0.333333, 1)"),
        ("1:2:4", "3 : 6 : 12"),
        (r"1:\sqrt{3}:2", r"2:\sqrt{12}:4"),
        ("6:3:2", r"1:\frac12:\frac13"),
        ("3:4:5", "a:b:c=3:4:5"),
        ("3:2", "1/2:1/3"),
        ("3:4", "3\N{FULLWIDTH COLON}4"),
        ("3:4", "6比8"),
        (r"\{x|x\geq 2\}", r"[2,+\infty)"),
        (r"\{x|1<x<3\}", "(1,3)"),
        (r"\left\{t \middle| t^2<4\right\}", "-2<x<2"),
        (r"\{x \in \mathbb{R} : x \neq 0\}", r"(-\infty,0)\cup(0,\infty)"),
        (r"\{x \mid x<1 \text{或} x\geqslant 3\}", r"(-\infty,1)\cup[3,\infty)"),
        (r"\{x|x>0且x≠1\}", r"(0,1)\cup(1,+\infty)"),
        (r"\{x\in Z|0<x<3\}", r"\{1,2\}"),
        (r"\{x|0\le x<3, x\in \mathbb{N}^*\}", "2, 1"),
        (r"\{x|x=k\pi, k\in Z\}", r"\{x \mid x = k\pi, k \in \mathbb{Z}\}"),
        ("x<1 or x>3", "(-oo, 1) U (3, inf)"),
        (r"3e^{2}+1", "3*exp(2) + 1"),
        (r"\sqrt{1+\sqrt{5}}", r"\sqrt(1 + sqrt(5))"),
        (r"\ln 4", "2*ln(2)"),
        ("3", "log2(8)"),
        (r"\frac{\pi}{4}", "atan(1)"),
        (r"2\sin x", "2*sin(x)"),
        (r"\frac{1}{x}", "x^-1"),
        ("|x-1|", "abs(x-1)"),
        (r"\sqrt{7}", "7**0.5"),
        (r"2\lg 3", r"\log_{10}9"),
        ("2", "cbrt(8)"),
        ("2+3i", "2.0 + 3.0i"),
        (r"\frac{1}{2}-i", "0.5 - 1.0*I"),
        ("120000000", "1.2亿"),
        ("35000", "3万5千"),
        ("35000", "三万五"),
        ("30005", "3万零5"),
        ("40000", r"4\text{万元}"),
        ("105", "一百零五"),
        ("12", "十二个"),
        ("5", "5千克"),
        ("5 km", "5公里"),
        ("12", "12\N{FULLWIDTH LEFT PARENTHESIS}个\N{FULLWIDTH RIGHT PARENTHESIS}"),
        ("-3", "负三"),
        ("0.25", "百分之二十五"),
        (r"\frac{2}{3}", "三分之二"),
        (r"2\sqrt{3}", r"\sqrt{12}厘米"),
        ("1, 5", "5、1"),
        ("x=2或x=-1", r"x=-1 \text{ 或者 } x=2"),
    ],
)
def test_the_same(one, other):
    assert grade(box(one), other).right
    assert grade(box(other), one).right


@QUICK
@given(st.integers(1, 999), st.integers(1, 999), st.integers(-300, 30), st.integers(-2, 2))
def test_small_values_compare_as_pythons_fractions_do(one, other, exponent, shift):
    other = one * 10**-shift if shift < 0 else other
    said, gold = rf"{one}\times10^{{{exponent}}}", f"{other}e{exponent + shift}"
    assert grade(box(said), gold).right == (one * Fraction(10) ** exponent == Fraction(gold))


def full_width(text):
    return text.translate({ord(each): ord(each) + 0xFEE0 for each in ",:;()"})


@pytest.mark.parametrize(
    ("response", "taken"),
    [
        ("答案:45。检验:45-5=40。", "45"),
        ("**答案**:45个\n共用了3步。", "45"),
        ("【答案】45\n【解析】9个5相加。", "45"),
        ("所以答案是45,因为40+5比44大1。", "45"),
        ("最终答案为 $45$。第2问略。", "45"),
        ("故答案为:45;理由见第2页。", "45"),
        ("答案是四十五。", "45"),
        ("解答:先算5个9,得45。", "45"),
        ("答:先得x=40。再加5,得y=45。", "45"),
        (r"答案是 \(45\)。共2步。", "45"),
        ("在44到45之间", "{44, 45}"),
        ("答:一共有45本书。", "45"),
        ("答:全市约有45万人。", "450000"),
        ("这袋米重45千克。", "45"),
        ("应该是45,而不是54。", "45"),
        ("需要2700秒或45分钟。", "45"),
        ("气温是负45度。", "-45"),
        ("The ratio is 2:45.", "2/45"),
        ("It is sqrt(2025) or so, I mean sqrt(45)", "6.70820393250"),
        ('{"answer": 45, "confidence": 0.9}', "45"),
        ("Answer: 45, because 9 * 5 = 45 and 4 + 5 = 9", "45"),
        ("答案是44或45", "{44, 45}"),
        ("答案:45或者44。", "{44, 45}"),
        ("有44个或45个。", "{44, 45}"),
        ("是44还是45?", "{44, 45}"),
        ("可能为43,44,45", "{43, 44, 45}"),
        ("结果是44和45", "{44, 45}"),
        ("答案:45小时20分", "{20, 45}"),
        (r"\boxed{44}或\boxed{45}", "{44, 45}"),
        ("答案不是45", None),
    ],
    ids=short,
)
def test_markers_hedges_and_units_in_a_sentence(response, taken):
    result = grade(response if response.isascii() else full_width(response), "45")
    assert (result.final_answer, result.right) == (taken, taken == "45")
