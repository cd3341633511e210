import pytest

from tests.engines.rewards.test_math_notation import full_width
from tests.engines.rewards.test_text_rewards import grade


def pick(response):
    return grade(response if response.isascii() else full_width(response), "B", name="multiple_choice").final_answer


@pytest.mark.parametrize(
    "response",
    [
        "答案:B",
        "【答案】 B <eoa>",
        "正确答案是(B)。",
        "答案为\N{FULLWIDTH LATIN CAPITAL LETTER B}",
        "综上,应选B项。",
        "我选B",
        "应该是B吧",
        "Let's go with B.",
        "A) No. The right one is B.",
        "B. 错误",
        "答案:B 不可逆反应",
        "<answer>B",
        r"故选: $\mathrm{B}$ 。",
        "选项B正确。",
        "A项错误,B项正确,C项不符合题意。",
        "B。维生素C易溶于水。",
        "如果选A,则矛盾。所以选择B。",
        "答案:B\n解析:A正确;B错误,符合题意。",
        '```json\n{"reasoning": "A is too small", "answer": "B"}\n```',
        '{"choice": "b", "confidence": 0.9}',
        "{'answer': '(B) Paris'}",
        '{"答案": "B"}',
        "b) Paris",
        "Answer: b",
        "The answer is b, since Rome is in Italy.",
        "I'd go with B here.",
        "My choice would be B.",
        "I think it's B.",
        "B is the best fit.",
        "Of the four, B is the most likely.",
        "The capital is Paris, which is option B.",
        "The answer to this question is B.",
        "It is not A, so B.",
        "It can't be (A). It must be (B).",
        "A. This is wrong.\nThe answer is B.",
        "Answer: A\nOn second thought, the answer is B.",
        "The answer is B or D. But D is too large, so the answer is B.",
        "答案应该是B或D。但是D太大,所以答案是B。",
        "If we choose A, nothing fits. We choose B.",
    ],
)
def test_picks(response):
    assert pick(response) == "B"


@pytest.mark.parametrize(
    "response",
    [
        "B. This statement is false.",
        "B. 该说法错误。",
        "B不对。",
        "不应该选B。",
        "可以排除(B)。",
        "答案不是B。",
        "The answer is not B.",
        "Not (B).",
        "I would not pick B.",
        "I don't think the answer is B.",
        "Answer: B is wrong",
        "(B) does not fit.",
        "答案是A或B",
        "答案:A、B",
        "答案:AB",
        "Answer: B. Paris C. Rome D. Oslo",
        "故选B和C。",
        '{"answer": ["B", "C"]}',
        "I would pick B or C.",
        "It is B or C.",
        "a. Rome\nb. Paris",
        "The answer is a city.",
        "Vitamin B helps.",
        "b is a constant",
        "e.g. Paris",
    ],
)
def test_picks_nothing(response):
    assert pick(response) is None
