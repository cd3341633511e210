"""Finds the differences that Math-Verify rounds away: to it, all values below a millionth can be the same."""

from collections.abc import Sequence
from typing import Any

import sympy

from reprise.engines.rewards.plain_numbers import read_number

# Digits at which two values that have not parted are taken for equal.
_MOST_DIGITS = 1000


def worked_out(expression: Any) -> Any:
    return expression.xreplace({each: sympy.Rational(str(each)) for each in expression.atoms(sympy.Float)}).doit()


def values_differ(gold: Any, given: Any) -> bool:
    """Of two answers that are alike in form. False where it cannot tell."""
    try:
        ours, theirs = _values(gold), _values(given)
        if len(ours) != len(theirs):
            return False
        if all(isinstance(each, sympy.Tuple | sympy.Interval | sympy.MatrixBase) for each in (gold, given)):
            return any(map(_differ, ours, theirs))
        return _has_a_stranger(ours, theirs) or _has_a_stranger(theirs, ours)
    except Exception:  # SymPy raises all kinds of errors on nonsense
        return False


def _has_a_stranger(values: Sequence[Any], others: Sequence[Any]) -> bool:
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
    one, other = worked_out(one), worked_out(other)
    try:
        gap = (one - other).evalf(15, subs=point, maxn=_MOST_DIGITS, strict=True)
    except sympy.PrecisionExhausted:
        return False
    return bool(abs(gap) > tolerance * abs(one.evalf(15, subs=point)))


def _rounding(decimal: Any) -> Any:
    """As a share of its value."""
    number = read_number(str(abs(decimal)))
    return sympy.Rational(2 * number.tolerance / number.value) if number and number.value else 0
