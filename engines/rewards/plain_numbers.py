"""Answers that are one number, perhaps with a unit. They are compared exactly, and without SymPy, which is slow."""

import re
from fractions import Fraction
from typing import NamedTuple

from reprise.engines.rewards.units import Unit, read_unit

DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)"
TIMES_TEN = r" ?(?:\\times|\\cdot|[*x]) *10 ?(?:\^|\*\*) ?"
_DECIMAL = rf"(?:(?:[1-9]\d{{0,2}}(?: \d{{3}})+(?![\d/])|{DIGITS})(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    r"[€£¥₹]? ?(?P<sign>[-+]?) ?[€£¥₹]?(?:"
    r"(?P<before>\d*)\.(?P<fixed>\d*)\\overline\{(?P<repeating>\d+)\}"
    rf"|(?:(?P<whole>\d+) ?)?\\frac\{{ ?(?P<top>-?{_DECIMAL}) ?\}}\{{ ?(?P<bottom>-?{_DECIMAL}) ?\}}"
    rf"|(?:(?P<units>\d+) )?(?P<over>{_DECIMAL}) ?/ ?(?P<under>{_DECIMAL})"
    rf"|(?P<decimal>{_DECIMAL})(?:(?:[eE]|{TIMES_TEN}\{{? ?)(?P<exponent>[-+]?\d{{1,3}})(?: ?\}})?)?"
    r")(?P<rest>.*)",
    re.ASCII,
)
# With so many digits after the point, a decimal stands for any number that rounds to it, as 0.333333 does for 1/3.
_ROUNDED_DIGITS = 6
# From here on, digits are the noise of binary floats, as in 0.30000000000000004.
_FLOAT_DIGITS, _FLOAT_NOISE = 15, Fraction(1, 10**13)


class Number(NamedTuple):
    value: Fraction
    tolerance: Fraction = Fraction(0)
    unit: Unit = Unit()

    def times(self, scale: int) -> "Number":
        return Number(self.value * scale, self.tolerance * scale, self.unit)

    def equals(self, other: "Number") -> bool:
        if self.unit.measure and other.unit.measure and self.unit.measure != other.unit.measure:
            return False
        if abs(self.value - other.value) <= max(self.tolerance, other.tolerance):
            return True
        percent, share = (self, other) if self.unit.measure == "percent" else (other, self)
        if percent.unit.measure != "percent" or share.unit.measure:
            return False
        return abs(percent.value / 100 - share.value) <= max(percent.tolerance / 100, share.tolerance)


def read_number(answer: str) -> Number | None:
    """`answer` is tidied."""
    match = _NUMBER.fullmatch(answer)
    unit = read_unit(match["rest"]) if match else None
    if not match or unit is None:
        return None
    try:
        value, tolerance = _magnitude(match)
    except ZeroDivisionError:
        return None
    return Number((-value if match["sign"] == "-" else value) * unit.scale, tolerance * unit.scale, unit)


def _magnitude(match: re.Match[str]) -> tuple[Fraction, Fraction]:
    if match["decimal"]:
        value, scale = _decimal(match["decimal"]), Fraction(10) ** int(match["exponent"] or 0)
        return value * scale, _tolerance(match["decimal"], value) * scale
    if repeating := match["repeating"]:
        tail = Fraction(int(repeating), 10 ** len(repeating) - 1) / 10 ** len(match["fixed"])
        return Fraction(f"0{match['before']}.{match['fixed']}0") + tail, Fraction(0)
    fraction = _decimal(match["top"] or match["over"]) / _decimal(match["bottom"] or match["under"])
    return int(match["whole"] or match["units"] or 0) + fraction, Fraction(0)


def _decimal(text: str) -> Fraction:
    return Fraction(text.replace(",", "").replace(" ", ""))


def _tolerance(text: str, value: Fraction) -> Fraction:
    places = text.partition(".")[2].rstrip("0")
    digits = len(places if value >= 1 else places.lstrip("0"))
    if digits < _ROUNDED_DIGITS:
        return Fraction(0)
    is_float = len(text.lstrip("0.")) > _FLOAT_DIGITS
    return max(Fraction(1, 2 * 10 ** len(places)), value * _FLOAT_NOISE if is_float else Fraction(0))
