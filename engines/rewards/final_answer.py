"""The math reward: finds a response's final answer, and compares it with the right one as a number."""

import re
from fractions import Fraction

_NUMBER = re.compile(
    # A dash right after a digit or a letter is an operator or a hyphen, not a sign.
    r"(?P<sign>(?<![\w)])-\$?)?"
    r"(?P<value>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<denominator>\d+)(?!\.?\d)|[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?",
    re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_DRESSING = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}|\^\{?\\circ\}?|\\[$%!, ]")
_UNIT = re.compile(r"(?: +[A-Za-z]+)+\.?$")
_MARKED_ANSWER = re.compile(r"(?:####(?! *\d+[.)] )|\banswer\**:)[\s*$]*(.+)", re.IGNORECASE)
_LONGEST_NUMBER = 1000
# Data sets round their repeating decimals, as in 0.6666666667, and keep the noise of binary floats.
_TOLERANCE = Fraction(1, 10**9)


def same_final_answer(response: str, answer: str) -> float:
    if response.count("<think>") > response.count("</think>"):
        return 0.0
    response, answer = _plain(response.rpartition("</think>")[2]), _plain(answer)
    boxed, stated = _boxed(response), next(reversed(_MARKED_ANSWER.findall(response)), None)
    gold = as_number(answer)
    if gold is None:
        return float(_squeezed(boxed or stated or response) == _squeezed(answer))
    if boxed:
        given = as_number(_UNIT.sub("", _LATEX_DRESSING.sub(r" \1", boxed.rpartition("=")[2]).strip()))
    else:
        # A marker counts only before a number: `####` also starts a heading, and `Answer:` a whole sentence.
        number = _NUMBER.match((stated or "").rpartition("=")[2].lstrip(" *$"))
        numbers = [number] if number else list(_NUMBER.finditer(response))
        given = _value(numbers[-1]) if numbers else None
    if given is None:
        return 0.0
    return float(given == gold or (gold.denominator != 1 and abs(given - gold) <= _TOLERANCE * abs(gold)))


def as_number(answer: str) -> Fraction | None:
    match = _NUMBER.fullmatch(_plain(answer).strip(" $%"))
    return _value(match) if match else None


def _plain(text: str) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", text).replace("\N{MINUS SIGN}", "-").replace("{,}", ",")


def _squeezed(text: str) -> str:
    return "".join(text.split()).rstrip(".").strip("$")


def _boxed(text: str) -> str | None:
    """The content of the last \\boxed{...}, if it is closed."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:end]
    return None


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _LONGEST_NUMBER or int(match["denominator"] or 1) == 0:
        return None
    value = Fraction(match["value"].replace(",", "")) / int(match["denominator"] or 1)
    return (-value if match["sign"] else value) * Fraction(10) ** int(match["exponent"] or 0)
