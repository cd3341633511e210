"""Answers that are more than a plain number, compared by Math-Verify. Only ending the process is sure to stop it."""

import logging
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

from reprise.engines.rewards.extraction.chinese import HAN
from reprise.engines.rewards.math.notation import INEQUALITY, SET_BUILDER, as_latex, without_text_commands
from reprise.engines.rewards.math.numbers import Number, read_number, read_unit

# Math-Verify warns that its own timeouts are off. They need the main thread, and would score a stuck comparison 0.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Its list of units has `m`, `t` and `ab`, and so would take 2m for 2.
_EXTRACTION = [
    LatexExtractionConfig(
        try_extract_without_anchor=True,
        boxed_match_priority=-1,
        normalization_config=NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none"),
    )
]
_TRAILING_TEXT = re.compile(
    r"(?<=[a-zA-Z\d})\]]) ?(\\text\{[^{}]*\}(?:\^\{?[23]\}?)?| [a-z]{4,}(?: [a-z]+)*| [cmk]m(?:\^[23])?"
    rf"|[{HAN}/]*[{HAN}])$"
)
# Its parser adds numbers that stand side by side, as in a mixed fraction: `5 6` would be 11, and `2(3)` 5.
_SIDE_BY_SIDE, _IMPLIED_PRODUCT = (
    re.compile(r"(?<![_^])\d +\d"),
    re.compile(r"(?<![_^])(?<![_^]\d)(\d|\d\)) ?\((?=[\d\\-])"),
)
_RATIO = re.compile(r"(?:[^=]*:[^=]*=)?([^:=,|]+(?::[^:=,|]+)+)")
_MOST_DIGITS, _LARGEST_FACTORIAL, _HIGHEST_EXPANDED_POWER = 100_000, 20_000, 12
_LONGEST_WRITTEN_BITS = 1000
_SHOWN_DIGITS, _COMPARED_DIGITS = 12, 40
# Digits at which two values that have not parted are taken for equal.
_MOST_WORKED_DIGITS = 1000
_OR, _AND = re.compile(r"\bor\b|\\lor\b|\\vee\b"), re.compile(r"\band\b|\\land\b|\\wedge\b|,(?![^(\[]*[)\]])")
_MEMBER = re.compile(r" *[a-z] *\\in *(?:\\mathbb *)?\{?([RZN])\}?( *[_^]\{?[*+]\}?)? *")
_NUMBERS = {"R": sympy.S.Reals, "Z": sympy.S.Integers, "N": sympy.S.Naturals0}


@lru_cache(maxsize=4096)
def read_expression(answer: str) -> Any:
    """None if it is no mathematics. `answer` is tidied."""
    if (unit := _TRAILING_TEXT.search(answer)) and (known := read_unit(unit[1])) and known.scale == 1:
        answer = answer[: unit.start()] if re.search(r"\d|\\pi", answer[: unit.start()]) else answer
    if (solutions := _solution_set(answer)) is not None:
        return solutions
    if ratio := _RATIO.fullmatch(answer):
        return _ratio([_parsed(term.strip()) for term in ratio[1].split(":")])
    return _parsed(answer)


def _parsed(answer: str) -> Any:
    if _SIDE_BY_SIDE.search(answer):
        return None
    answer = _IMPLIED_PRODUCT.sub(r"\1\\cdot(", as_latex(answer))
    found = parse(f"$${answer}$$", _EXTRACTION, "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _ratio(terms: list[Any]) -> Any:
    """A ratio in a normal form. The parser would divide all the terms, and so take 2:3:5 for 4:3:10."""
    if not all(isinstance(each, sympy.Expr) and not each.is_Matrix and not _is_huge(each) for each in terms):
        return None
    if len(terms) == 2:
        return terms[0] / terms[1]
    first = next((each for each in terms if not each.is_zero), 1)
    return sympy.Tuple(sympy.Symbol("ratio"), *(each / first for each in terms))


def is_range_and_list(one: Any, other: Any) -> bool:
    pairs = (one, other), (other, one)
    return any(isinstance(a, sympy.Interval | sympy.And) and isinstance(b, sympy.FiniteSet) for a, b in pairs)


def same_expression(gold: Any, given: Any) -> bool:
    """Each is a Number, or comes from `read_expression`."""
    if any(not isinstance(each, Number) and _is_huge(each) for each in (gold, given)):
        return bool(gold == given)
    for number, other in ((gold, given), (given, gold)):
        # Math-Verify rounds to six places, where 0.0000001 and 0.0000002 are the same.
        value = _real_value(other) if isinstance(number, Number) else None
        if value is not None and (value.is_Rational or number.tolerance):
            exact = value if value.is_Rational else sympy.Rational(value.evalf(_COMPARED_DIGITS))
            return number.equals(Number(Fraction(exact.p, exact.q)))
    gold, given = (sympy.Rational(each.value) if isinstance(each, Number) else each for each in (gold, given))
    is_same = verify(gold, given, allow_set_relation_comp=True, timeout_seconds=None)
    return is_same and not _values_differ(gold, given) and not _only_share_having_no_solution(gold, given)


def _only_share_having_no_solution(gold: Any, given: Any) -> bool:
    """Math-Verify compares what two equations solve to, which is nothing for both `x^2+1=0` and `x^2+2=0`."""
    if not all(isinstance(each, sympy.Eq) and each.free_symbols for each in (gold, given)) or gold == given:
        return False
    try:
        factor = sympy.simplify((gold.lhs - gold.rhs) / (given.lhs - given.rhs))
        return not factor.is_number and not sympy.solve(gold, gold.free_symbols)
    except Exception:  # as in `normal_form`
        return False


def normal_form(expression: Any) -> str | None:
    """None if SymPy cannot work it out. It raises all kinds of errors on nonsense, such as a set to a power."""
    try:
        return None if _is_huge(expression) else _written(expression)
    except Exception:
        return None


def _written(expression: Any) -> str:
    if isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol:
        return _written(expression.rhs)
    if isinstance(expression, sympy.FiniteSet):
        items = sorted(set(map(_written, expression.args)))
        return items[0] if len(items) == 1 else "{" + ", ".join(items) + "}"
    if isinstance(expression, sympy.Interval):
        ends = f"{_written(expression.start)}, {_written(expression.end)}"
        return f"{'(' if expression.left_open else '['}{ends}{')' if expression.right_open else ']'}"
    if isinstance(expression, sympy.Union):
        return " U ".join(sorted(map(_written, expression.args)))
    if isinstance(expression, sympy.Tuple):
        return f"({', '.join(map(_written, expression))})"
    if isinstance(expression, sympy.MatrixBase):
        return f"[{'; '.join(', '.join(map(_written, row)) for row in expression.tolist())}]"
    value = _worked_out(expression)
    if value is sympy.false and expression.free_symbols:  # as for every equation without a real solution
        return str(expression)
    if value.is_Rational and max(abs(value.p), value.q).bit_length() < _LONGEST_WRITTEN_BITS:
        return str(value)
    if value.is_number:
        return str(value.evalf(_SHOWN_DIGITS))
    if all(not power.exp.is_number or abs(power.exp) <= _HIGHEST_EXPANDED_POWER for power in value.atoms(sympy.Pow)):
        value = sympy.expand(value)
    return str(value.canonical if value.is_Relational else value)


def _real_value(expression: Any) -> Any:
    if isinstance(expression, sympy.Eq):
        expression = expression.rhs
    try:
        value = _worked_out(expression)
        return value if value.is_number and value.is_real and value.evalf().is_Number else None
    except Exception:  # as in `normal_form`
        return None


def _is_huge(expression: Any) -> bool:
    """Whether it has a power or a factorial that would take long to write out. Inner ones are seen first."""
    for node in sympy.postorder_traversal(list(expression) if isinstance(expression, sympy.MatrixBase) else expression):
        if isinstance(node, sympy.factorial | sympy.binomial) and _size(node.args[0]) > _LARGEST_FACTORIAL:
            return True
        if isinstance(node, sympy.Pow | sympy.exp):
            base = _size(node.base)
            digits = max(abs(sympy.log(base, 10).evalf()), 1) if base else 1
            if base != 1 and _size(node.exp) * digits > _MOST_DIGITS:
                return True
    return False


def _size(expression: Any) -> Any:
    """The absolute value, or 0 for an expression that is not a number."""
    try:
        size = abs(expression.evalf())
    except Exception:  # as in `normal_form`
        return 0
    return (1 if size == 1.0 else size) if size.is_Float else 0


def _solution_set(answer: str) -> Any:
    r"""The set that a condition on one variable describes, as in `\{x \mid x > 1\}` or `x < 1 or x > 3`, or None.

    Math-Verify reads neither as a set.
    """
    text = without_text_commands(answer)
    try:
        if builder := SET_BUILDER.fullmatch(text):
            domain = _solutions(builder["head"], builder["variable"]) if r"\in" in builder["head"] else None
            found = _union(builder["condition"], builder["variable"])
            return _listed(found if domain is None else found & domain)
        if INEQUALITY.search(text) and (_OR.search(text) or _AND.search(text)):
            (variable,) = set(re.findall(r"[a-z]", re.sub(r"\\[a-z]+|\b(?:or|and|e)\b", "", text)))
            found = _union(text, variable)
            return _listed(_union(text.replace(",", " or "), variable) if found.is_empty else found)
    except Exception:  # SymPy raises all kinds of errors on what it cannot solve
        return None
    return None


def _union(condition: str, variable: str) -> Any:
    return sympy.Union(
        *(
            sympy.Intersection(*(_solutions(each, variable) for each in _AND.split(case) if each.strip()))
            for case in _OR.split(condition)
        )
    )


def _solutions(condition: str, variable: str) -> Any:
    if (member := _MEMBER.fullmatch(condition)) and condition.lstrip().startswith(variable):
        numbers = _NUMBERS[member[1]]
        return numbers & sympy.Interval.open(0, sympy.oo) if member[2] else numbers
    relation = _parsed(condition.strip())
    if [each.name for each in relation.free_symbols] != [variable]:
        raise ValueError("it has another variable")
    if isinstance(relation, sympy.Eq) and isinstance(relation.rhs, sympy.Set):  # the parser's form of `x \in [1, 2]`
        return relation.rhs
    sides = relation.args if isinstance(relation, sympy.And) else [relation]
    return sympy.Intersection(*(each.doit().as_set() for each in sides))


def _listed(found: Any) -> Any:
    is_short_range = isinstance(found, sympy.Range) and found.is_finite_set and found.size <= 1000
    return sympy.FiniteSet(*found) if is_short_range else found


def _worked_out(expression: Any) -> Any:
    return expression.xreplace({each: sympy.Rational(str(each)) for each in expression.atoms(sympy.Float)}).doit()


def _values_differ(gold: Any, given: Any) -> bool:
    """Finds the differences that Math-Verify rounds away: to it, all values below a millionth can be the same.

    The two are alike in form. False where it cannot tell.
    """
    try:
        ours, theirs = _values(gold), _values(given)
        if len(ours) != len(theirs):
            return False
        if all(isinstance(each, sympy.Tuple | sympy.Interval | sympy.MatrixBase) for each in (gold, given)):
            return any(map(_differ, ours, theirs))
        return _has_an_unmatched_value(ours, theirs) or _has_an_unmatched_value(theirs, ours)
    except Exception:  # SymPy raises all kinds of errors on nonsense
        return False


def _has_an_unmatched_value(values: Sequence[Any], others: Sequence[Any]) -> bool:
    return any(all(_differ(value, other) for other in others) for value in values)


def _values(expression: Any) -> list[Any]:
    """An equation that is not solved has none, since any multiple of it is the same."""
    if isinstance(expression, sympy.MatrixBase):
        inner = list(expression)
    elif isinstance(expression, sympy.Interval):
        inner = [each for each in (expression.start, expression.end) if each not in (sympy.oo, -sympy.oo)]
    elif isinstance(expression, sympy.Tuple | sympy.FiniteSet | sympy.Union | sympy.And):
        inner = list(expression.args)
    elif expression.is_Relational:
        left, right = expression.args
        inner = [right] if left.is_Symbol else [left] if right.is_Symbol else []
    else:
        return [expression]
    return [value for each in inner for value in _values(each)]


def _differ(one: Any, other: Any) -> bool:
    is_percent = any(each.has(sympy.UnevaluatedExpr) for each in (one, other))
    if one == other or is_percent or one.free_symbols != other.free_symbols:
        return False
    point = {each: sympy.Rational(17 + 6 * n, 13) for n, each in enumerate(sorted(one.free_symbols, key=str))}
    tolerance = sum(_rounding(number) for each in (one, other) for number in each.atoms(sympy.Float))
    one, other = _worked_out(one), _worked_out(other)
    try:
        gap = (one - other).evalf(15, subs=point, maxn=_MOST_WORKED_DIGITS, strict=True)
    except sympy.PrecisionExhausted:
        return False
    return bool(abs(gap) > tolerance * abs(one.evalf(15, subs=point)))


def _rounding(decimal: Any) -> Any:
    """How far a decimal may have been rounded, as a share of its value."""
    number = read_number(str(abs(decimal)))
    return sympy.Rational(2 * number.tolerance / number.value) if number and number.value else 0
