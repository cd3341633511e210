"""An episode with a tool: the model writes a calculation, reads its result, and then answers."""

import operator
import re
from fractions import Fraction

from reprise.engines.rl.episodes import Episode

_NUMBER = r"(\d{1,12}(?:\.\d{1,12})?)"
_CALCULATION = re.compile(rf"{_NUMBER} *([-+*x/]) *{_NUMBER}")
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "x": operator.mul, "/": operator.truediv}


def calculate(text: str) -> str | None:
    """The result of the last calculation in the text. What a model writes is parsed, and never given to `eval`."""
    if not (found := _CALCULATION.findall(text)):
        return None
    left, symbol, right = found[-1]
    try:
        return f"{float(_OPERATORS[symbol](Fraction(left), Fraction(right))):.12g}"
    except ZeroDivisionError:
        return "no result"


async def solve(episode: Episode) -> None:
    """Returns nothing, so the recipe's reward grades the last reply."""
    reply = await episode.generate(max_tokens=32)
    if result := calculate(reply):
        episode.add("user", f"The calculator gives {result}. What is the answer?")
        await episode.generate(max_tokens=16)
