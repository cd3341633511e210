"""Bash's whole-number arithmetic, by way of Python's parser. Nothing is evaluated but the operators listed here."""

import ast
import operator
import re
from collections.abc import Callable


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _wrapped(number: int) -> int:
    """Bash's numbers have 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda left, right: left - right * _quotient(left, right),
    ast.Pow: lambda left, right: pow(left, right, 2**64),
    ast.LShift: lambda left, right: left << right % 64,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def calculate(expression: str) -> int | None:
    """Of numbers alone. None for what is not understood."""
    # Python's `~` binds as bash's `!` does.
    spelt = re.sub(r"!(?!=)", "~", expression).replace("&&", " and ").replace("||", " or ")
    if choice := re.fullmatch(r"([^?:]+)\?([^?:]+):([^?:]+)", expression):
        holds = calculate(choice[1])
        return None if holds is None else calculate(choice[2 if holds else 3])
    try:
        return None if "~" in expression else _value(ast.parse(" ".join(spelt.split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, MemoryError):  # the last is the parser's own limit
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return _wrapped(number)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return _wrapped(_OPERATORS[type(sign)](_value(left), _value(right)))
        case ast.UnaryOp(unary, operand):
            return int(_OPERATORS[type(unary)](_value(operand)))
        case ast.BoolOp(joint, values):
            return int((all if isinstance(joint, ast.And) else any)(map(_value, values)))
    raise ValueError(node)
