"""Rewrites what Chinese says about an answer (markers, hedges, numerals) in the words and digits that rewards read."""

import re
from decimal import Decimal

HAN = "\u4e00-\u9fff"
"""For a character class."""
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
"""For a character class: Thai, Lao, Chinese, Japanese and Korean, where spaces do not mark off words."""
# Each unit's English name, and then its Chinese spellings.
_UNITS = """
    degree 度 摄氏度, radian 弧度, yuan 元 块 块钱 元钱, jiao 角 毛, dollar 美元, euro 欧元,
    millimeter 毫米 平方毫米 立方毫米, centimeter 厘米 平方厘米 立方厘米, decimeter 分米 平方分米 立方分米,
    meter 米 平方米 立方米, kilometer 千米 公里 平方千米 平方公里, hectare 公顷, mu 亩,
    milligram 毫克, gram 克, kilogram 千克 公斤, jin 斤, tonne 吨, milliliter 毫升, liter 升,
    second 秒 秒钟, minute 分钟, hour 小时 个小时, day 天, week 周 星期 个星期, month 个月, year 年
"""
MEASURES = {each: name for name, *spellings in map(str.split, _UNITS.split(",")) for each in spellings}
# `千` and `百` also begin units, such as 千克.
SCALE = r"(?:[十百千]?万亿?|[十百千]?亿|千(?![克米瓦卡帕焦伏赫牛字])|百(?![分帕]))"
CHANGES_THE_VALUE = r".*(?:以[上下内]|左右|[多余半不错非]|至[少多]|分之|次方|的?平方$|的?立方$).*|十.*"

_DIGITS = dict(zip("零一二三四五六七八九\u3007两", (*range(10), 0, 2), strict=True))
_PLACES = {"十": 10, "百": 100, "千": 1000}
_GROUPS = {"万": 10**4, "亿": 10**8}
_DIGIT = f"[{''.join(_DIGITS)}]"
_SPELLED = rf"(?:十|{_DIGIT})(?:{_DIGIT}|[十万亿]|{SCALE}){{0,30}}(?:点{_DIGIT}{{1,20}})?"
_WRITTEN = r"(?<![\d.])(?:\d{1,3}(?:,\d{3}){1,5}|\d{1,20})(?:\.\d{1,20})?"
_NUMERAL = rf"(?:{_WRITTEN}|{_SPELLED})"
COUNTER = rf"(?:{'|'.join(MEASURES)}|[个只人本条张次种件岁辆棵名位倍页支台分])"
_HAS_HAN = re.compile(f"[{HAN}]")
_WORDS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"最终的?(?:答案|结果)\**[是为]\**:?", " final answer is "),
        (r"""(?:\[答案\]:?|(?<!["'])(?:答案|(?<![解问])答)\** ?:) *""", " Answer: "),
        (r"(?:(?:答案|正确的?选项)\**(?:应该|应当|应|就|一定)?(?:是(?!否)|为|选择?)|故填)\**:? *", " answer is "),
        (
            r"(?:故|所以|因此|本题|综上),? ?(?:应该?)?选择?(?:选项)?:? *(?=[*$( ]*(?:\\[a-z]+\{)?[A-Za-z](?![A-Za-z]))",
            " answer is ",
        ),
        (r"(?:或[者许]?|也许|要么|(?:也有?|还有?)可[能以](?=[是为\d]))(?:可能)?(?:[是为]|等于)?", " or "),
        (r"(?<=\d)[到至](?=[\d.]+.?之间)|(?:(?<=[\dA-Z})$])|(?<=\d.))还是", " or "),
        (r"(?<=[\dA-Za-z})\]$]) ?(?:[和与及]|并?且) ?(?=[-\dA-Za-z({$\\|])|(?<=\{) ?[和且] ?(?=\})", " and "),
        (r"[而并]?不(?:太?可能|可以|应[该当]?|一定|[会能])?(?:是|为|等于)|并非|而非", " not "),
        (r"因为|由于", " because "),
        (r"(?<=\d)比(?=\d)", ":"),
        (r"(?:^|(?<=[{ ]))大?约(?:为|等于)? ?(?=\d)", ""),
        (rf"负(?=\d|{_SPELLED})", " -"),
        (r"根号 ?(\d+)", r"\\sqrt{\1}"),
    )
]
_PERCENT = re.compile(rf"(?<![{''.join(_DIGITS)}\d])百分之({_NUMERAL})")
_FRACTION = re.compile(rf"(?:({_NUMERAL})又)?({_NUMERAL})分之({_NUMERAL})")
_SCALED = re.compile(rf"{_WRITTEN} ?{SCALE}(?:零?\d{{1,4}}{SCALE})*(?:零?\d{{1,8}}(?![\d.]\d))?")
# Elsewhere a numeral is mostly part of a word, as in 一共.
_STATED = re.compile(rf"(^|answer is |Answer: |\{{)( *-?)({_SPELLED})(?={COUNTER}?(?:[。,.}}\n]|$))")
_LARGE = r"([十百千]?万亿?|[十百千]?亿)"
_ASKED_IN = re.compile(rf"(?:多少|几|单位[:\uff1a是为]?|[_(\uff08)\uff09]|\\q?quad|\\underline\S*)[\s$}}]*{_LARGE}")
_GIVEN_IN = re.compile(rf"{_LARGE}([{HAN}]?)")
_PIECE = re.compile(r"[\d.]+|.")


def in_plain_words(text: str) -> str:
    """Rewrites a text whose full-width punctuation has already been made ASCII."""
    if not _HAS_HAN.search(text):
        return text
    for pattern, replacement in _WORDS:
        text = pattern.sub(replacement, text)
    text = _PERCENT.sub(lambda match: f"{_digits(match[1])}%", text)
    text = _FRACTION.sub(
        lambda match: rf"{_digits(match[1]) if match[1] else ''}\frac{{{_digits(match[3])}}}{{{_digits(match[2])}}}",
        text,
    )
    text = _SCALED.sub(lambda match: _digits(match[0]), text)
    return _STATED.sub(lambda match: match[1] + match[2] + _digits(match[3]), text)


def asked_scale(prompt: str) -> int | None:
    """10,000 for `多少万元`. An amount that the problem only gives, such as `3万元`, says nothing about the answer."""
    asked = _ASKED_IN.findall(prompt)
    return int(_digits(f"1{asked[-1]}")) if asked else None


def written_scale(text: str, *, in_a_unit: bool = False) -> int | None:
    """10,000 for `3万元`. In `3万` it is part of the number, and of no unit."""
    match = _GIVEN_IN.search(text)
    return int(_digits(f"1{match[1]}")) if match and (match[2] or not in_a_unit) else None


def _digits(numeral: str) -> str:
    """The decimal digits of a numeral such as `三万五千`, `3万5` or `1.2亿`."""
    whole, _, places = numeral.replace(",", "").replace(" ", "").partition("点")
    total = group = number = Decimal(0)
    place = 1  # of a digit that ends the numeral: the 5 of 3万5 is 5,000
    for piece in _PIECE.findall(whole):
        if piece in _PLACES:
            group, number, place = group + (number or 1) * _PLACES[piece], Decimal(0), _PLACES[piece] // 10
        elif scale := _GROUPS.get(piece):
            total = total + (group + number) * scale if total > scale else (total + group + number) * scale
            group, number, place = Decimal(0), Decimal(0), scale // 10
        else:
            number = 10 * number + _DIGITS[piece] if piece in _DIGITS else Decimal(piece)
            place = place if 0 < number < 10 and len(piece) == 1 else 1
    fraction = Decimal("0." + "".join(str(_DIGITS[each]) for each in places))
    return f"{(total + group + number * place + fraction).normalize():f}"
