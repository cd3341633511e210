r"""Sets that a condition describes: `\{x \mid x > 1\}`, or `x < 1 or x > 3`. Math-Verify reads neither as a set."""

import re
from collections.abc import Callable
from typing import Any

import sympy

from reprise.engines.rewards.latex import INEQUALITY, SET_BUILDER, without_text_commands

_OR, _AND = re.compile(r"\bor\b|\\lor\b|\\vee\b"), re.compile(r"\band\b|\\land\b|\\wedge\b|,(?![^(\[]*[)\]])")
_MEMBER = re.compile(r" *[a-z] *\\in *(?:\\mathbb *)?\{?([RZN])\}?( *[_^]\{?[*+]\}?)? *")
_NUMBERS = {"R": sympy.S.Reals, "Z": sympy.S.Integers, "N": sympy.S.Naturals0}


def solution_set(answer: str, parse: Callable[[str], Any]) -> Any:
    """None unless it is such a set, of one variable. `answer` is tidied."""
    text = without_text_commands(answer)
    try:
        if builder := SET_BUILDER.fullmatch(text):
            domain = _solutions(builder["head"], builder["variable"], parse) if r"\in" in builder["head"] else None
            found = _union(builder["condition"], builder["variable"], parse)
            return _listed(found if domain is None else found & domain)
        if INEQUALITY.search(text) and (_OR.search(text) or _AND.search(text)):
            (variable,) = set(re.findall(r"[a-z]", re.sub(r"\\[a-z]+|\b(?:or|and|e)\b", "", text)))
            found = _union(text, variable, parse)
            return _listed(_union(text.replace(",", " or "), variable, parse) if found.is_empty else found)
    except Exception:  # SymPy raises all kinds of errors on what it cannot solve
        return None
    return None


def _union(condition: str, variable: str, parse: Callable[[str], Any]) -> Any:
    return sympy.Union(
        *(
            sympy.Intersection(*(_solutions(each, variable, parse) for each in _AND.split(case) if each.strip()))
            for case in _OR.split(condition)
        )
    )


def _solutions(condition: str, variable: str, parse: Callable[[str], Any]) -> Any:
    if (member := _MEMBER.fullmatch(condition)) and condition.lstrip().startswith(variable):
        numbers = _NUMBERS[member[1]]
        return numbers & sympy.Interval.open(0, sympy.oo) if member[2] else numbers
    relation = parse(condition.strip())
    if [each.name for each in relation.free_symbols] != [variable]:
        raise ValueError("it has another variable")
    if isinstance(relation, sympy.Eq) and isinstance(relation.rhs, sympy.Set):  # the parser's form of `x \in [1, 2]`
        return relation.rhs
    sides = relation.args if isinstance(relation, sympy.And) else [relation]
    return sympy.Intersection(*(each.doit().as_set() for each in sides))


def _listed(found: Any) -> Any:
    is_short_range = isinstance(found, sympy.Range) and found.is_finite_set and found.size <= 1000
    return sympy.FiniteSet(*found) if is_short_range else found
