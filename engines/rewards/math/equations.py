"""Tells an equation, such as `2x+5y=7`, from a value with a name, such as `x=4`, which stands for its right side."""

import re

from reprise.engines.rewards.math.notation import tidied

_ITEMS = re.compile(r"[,;](?![^()]*\))|\b(?:or|and)\b")
_NO_VARIABLES = re.compile(
    r"\\text\{[^{}]*\}|(?<![\\a-zA-Z])[a-zA-Z]{4,}|_(?:\{[^{}]*\}|\w)|\^\{?(?:\\circ|\\prime|-1(?=\}?\())\}?"
    r"|\\(?!alpha|beta|theta|rho|lambda|mu|[dt]?frac|cdot|times|sqrt)[a-zA-Z]+"
)
_ARGUMENTS = re.compile(r"(?<=[fghA-Z'])\([^()]*\)")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]|\\(?:alpha|beta|theta|rho|lambda|mu)")
_OPERATION = re.compile(r"[-+*/^\d]|\\(?:frac|cdot|times|sqrt)|\b[a-z](?: ?[xyz]){1,2}\b|\|[a-z]\||\\rho *\\?[a-z]")
_COORDINATE = re.compile(r"(?<![a-zA-Z\\])[xyz]{1,3}(?![a-zA-Z])")
_FUNCTION_OF_ONE_VARIABLE = re.compile(
    r"\\?(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)|ln|lg|log)(?:\\(?:frac|pi|circ)|[^a-zA-Z\\])*"
    r"(?:[a-zA-Z]|\\(?:alpha|beta|theta))(?:\\(?:frac|pi|circ)|[^a-zA-Z\\])*"
)
_CALCULUS = re.compile(r"\\frac\{(d|\\partial)[^+=-]*\}\{\1[^+=-]*\}|d[a-z]/d[a-z]|\\i+nt(?![a-z]{2}).*d[a-z]|\\lim.*")
_ASKS_FOR_AN_EQUATION = re.compile(r"\bequations? (?:of|for)\b|的\w{0,2}方程", re.IGNORECASE)


def is_equation(answer: str) -> bool:
    """Whether it, or an item of it, says more than what one quantity is. `answer` is tidied."""
    return "=" in answer and any(_has_an_expression_on_the_left(item) for item in _ITEMS.split(answer) if "=" in item)


def works_out_a_quantity(answer: str, prompt: str) -> bool:
    """As `m+n=125` does, where a value is asked for. `x^2+y^2=25` is a curve, unless the prompt asks for that side."""
    left = _bare(answer.partition("=")[0].replace(" ", ""))
    return not (_COORDINATE.search(left) and re.search(r"\d", left)) or names_a_quantity(answer, prompt)


def names_a_quantity(answer: str, prompt: str) -> bool:
    """Whether the left side is a derivative, an integral, a function's value, or what the prompt asks for."""
    left, _, right = answer.replace(r"\text{d}", "d").partition("=")
    left = left.replace(" ", "")
    if _CALCULUS.fullmatch(left):
        return True
    if _FUNCTION_OF_ONE_VARIABLE.fullmatch(left) and not _VARIABLE.search(_bare(right)):
        return True
    spelling = " *".join(map(re.escape, _without_brackets(left)))
    text = re.sub(r" *([-+=<>^/]) *", r"\1", _without_brackets(tidied(prompt)))
    is_asked = re.search(rf"(?<![-+=<>/{{\w^]){spelling}(?![-+=<>^/}}\w]| *\\[lgn]e)", text, re.ASCII)
    return bool(is_asked) and not _ASKS_FOR_AN_EQUATION.search(prompt)


def _without_brackets(text: str) -> str:
    r"""Removes the brackets that change nothing, as in `\sin(2x)` and `x^{2}`."""
    return re.sub(r"\((\w+)\)|(?<=[_^])\{(\w)\}", r"\1\2", text)


def _has_an_expression_on_the_left(item: str) -> bool:
    left, _, right = (_bare(side) for side in item.partition("="))
    if _VARIABLE.search(left):
        return bool(_OPERATION.search(left))
    return bool(re.search(r"\d", left) and _COORDINATE.search(right))  # `0=x+y`, but not `3+4=7`


def _bare(side: str) -> str:
    return _ARGUMENTS.sub("", _NO_VARIABLES.sub("", side))
