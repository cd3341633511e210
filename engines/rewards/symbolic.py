"""Answers that are more than a plain number, compared by Math-Verify. Only ending the process stops it for sure."""

import logging
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

from reprise.engines.rewards.calculator import as_latex
from reprise.engines.rewards.chinese import HAN
from reprise.engines.rewards.exact_values import values_differ, worked_out
from reprise.engines.rewards.plain_numbers import Number
from reprise.engines.rewards.solution_sets import solution_set
from reprise.engines.rewards.units import read_unit

# It warns that its own timeouts are off. They need the main thread, and would turn a stuck comparison into a zero.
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


@lru_cache(maxsize=4096)
def read_expression(answer: str) -> Any:
    """None if it is no mathematics. `answer` is tidied."""
    if (unit := _TRAILING_TEXT.search(answer)) and (known := read_unit(unit[1])) and known.scale == 1:
        answer = answer[: unit.start()] if re.search(r"\d|\\pi", answer[: unit.start()]) else answer
    if (solutions := solution_set(answer, _parsed)) is not None:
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
    """Of two terms, their quotient. The parser would divide on, so that 2:3:5 would be 4:3:10."""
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
    return is_same and not values_differ(gold, given) and not _only_share_having_no_solution(gold, given)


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
    value = worked_out(expression)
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
        value = worked_out(expression)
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
    """0 for what is no number."""
    try:
        size = abs(expression.evalf())
    except Exception:  # as in `normal_form`
        return 0
    return (1 if size == 1.0 else size) if size.is_Float else 0
