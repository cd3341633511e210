"""What may follow a number without making it another answer."""

import re
from typing import NamedTuple

from reprise.engines.rewards import chinese
from reprise.engines.rewards.latex import without_text_commands
from reprise.engines.rewards.markers import HEDGE

_MEASURES = {
    spelling: spellings[0]
    for spellings in map(
        str.split,
        (
            *("percent % pct", "degree deg", "radian rad", "dollar usd", "cent", "euro eur", "am", "pm"),
            *("millimeter millimetre mm", "centimeter centimetre cm", "meter metre m", "kilometer kilometre km"),
            *("inch inches in", "foot feet ft", "yard yd", "mile mi", "mph", "kph kmh kmph"),
            *("milligram mg", "gram g", "kilogram kg", "ounce oz", "pound lb"),
            *("milliliter millilitre ml", "liter litre l", "gallon gal"),
            *("second sec s", "minute min", "hour hr h", "day", "week", "month", "year yr"),
        ),
    )
    for spelling in spellings
} | chinese.MEASURES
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
_BRACKETED = re.compile(
    rf" ?\( ?([{chinese.HAN}/]+|\\text\{{ ?[{chinese.HAN}/]+ ?\}}) ?\)"
)  # as schools write it: 12(个)
_ORDINAL = re.compile(r"\^?\{?(?:\\text\{)?(?:st|nd|rd|th)\}*")


class Unit(NamedTuple):
    measure: str | None = None
    """One name for all spellings, if it is a well-known one."""
    scale: int = 1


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
