"""Answers that are one number, perhaps with a unit. They are compared exactly, without SymPy, which is slow."""

import re
from fractions import Fraction
from typing import NamedTuple

from reprise.engines.rewards.extraction import chinese
from reprise.engines.rewards.extraction.markers import HEDGE
from reprise.engines.rewards.math.notation import without_text_commands

# Each unit's name, and then its other spellings.
_UNITS = """
    percent % pct, degree deg, radian rad, dollar usd, cent, euro eur, am, pm,
    millimeter millimetre mm, centimeter centimetre cm, meter metre m, kilometer kilometre km,
    inch inches in, foot feet ft, yard yd, mile mi, mph, kph kmh kmph,
    milligram mg, gram g, kilogram kg, ounce oz, pound lb,
    milliliter millilitre ml, liter litre l, gallon gal,
    second sec s, minute min, hour hr h, day, week, month, year yr
"""
_MEASURES = {each: names[0] for names in map(str.split, _UNITS.split(",")) for each in names} | chinese.MEASURES
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_CHANGES_THE_VALUE = re.compile(
    rf"{HEDGE}|and|not|than|least|most|plus|minus|point|factorial|cubed|root|sqrt|pi|[ei]|sin|cos|tan|log|half|halves"
    r"|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth)s|one|two|three|four|five|six|seven|eight|nine"
    r"|[\N{GREEK SMALL LETTER ALPHA}-\N{GREEK SMALL LETTER PSI}]|" + chinese.CHANGES_THE_VALUE
)
_DEGREES = re.compile(r"\^ ?(?:\\circ|\{ ?\\circ ?\})(?: ?(?:[CF]\b|\\text\{ ?[CF]\}))?|\\degree")
_WORDS = re.compile(r"(?:(?:[^\W\d_]|%)+(?![^\W\d_]|%)(?:\^\{?[23]\}?)?[ ./'-]*)+")
_WORD = re.compile(r"[^\W\d_]+|%")
_CHINESE_SCALE = re.compile(chinese.SCALE)
# A unit as schools write it: 12(个).
_BRACKETED = re.compile(rf" ?\( ?([{chinese.HAN}/]+|\\text\{{ ?[{chinese.HAN}/]+ ?\}}) ?\)")
_ORDINAL = re.compile(r"\^?\{?(?:\\text\{)?(?:st|nd|rd|th)\}*")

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


class Unit(NamedTuple):
    """What may follow a number without making it another answer."""

    measure: str | None = None
    """One name for all spellings, if it is a well-known one."""
    scale: int = 1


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
    """None unless the answer, which has been through `tidied`, is one number with at most a unit."""
    match = _NUMBER.fullmatch(answer)
    unit = read_unit(match["rest"]) if match else None
    if not match or unit is None:
        return None
    try:
        value, tolerance = _magnitude(match)
    except ZeroDivisionError:
        return None
    return Number((-value if match["sign"] == "-" else value) * unit.scale, tolerance * unit.scale, unit)


def read_unit(text: str) -> Unit | None:
    """None if this text, after a number, is something else: a variable, an operation or a second answer."""
    text = bracketed[1] if (bracketed := _BRACKETED.fullmatch(text)) else text
    if not text or _ORDINAL.fullmatch(text):
        return Unit()
    text = _DEGREES.sub(" degree ", text).replace(r"\%", " % ").replace("per cent", "percent")
    plain = without_text_commands(text).lower().replace("a.m", "am").replace("p.m", "pm")
    if scaled := _CHINESE_SCALE.match(plain):  # as in `3 \text{万元}`
        unit = read_unit(plain[scaled.end() :])
        return unit and unit._replace(scale=unit.scale * int(chinese.in_plain_words(f"1{scaled[0]}")))
    if not _WORDS.fullmatch(plain):
        return None
    words = _WORD.findall(plain)
    if any(_CHANGES_THE_VALUE.fullmatch(word) for word in words) or words[0] == "squared":
        return None
    if not text.lstrip().startswith(r"\text") and _is_variable(words[0], is_apart=text.startswith(" ")):
        return None
    scale = 1
    while words and words[0] in _SCALES:
        scale *= _SCALES[words.pop(0)]
    return Unit(_measure(words[0]) if len(words) == 1 else None, scale)


def _measure(word: str) -> str | None:
    return _MEASURES.get(word) or (_MEASURES.get(word.removesuffix("s")) if len(word) > 2 else None)


def _is_variable(word: str, is_apart: bool) -> bool:
    """As in `2m`, `2 x` and `2 xyz`, but not in `2 m`, `2cm` and `2 apples`."""
    if word == "%" or not word.isascii():
        return False
    if _measure(word):
        return len(word) == 1 and not is_apart
    return not (is_apart and (word in ("sq", "cu") or (len(word) > 2 and word != "abc" and re.search("[aeiou]", word))))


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
