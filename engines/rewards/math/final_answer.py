"""Finds the final answer of a mathematical response. Several come back as one list, which no single number equals."""

import re
from itertools import pairwise

from reprise.engines.rewards.extraction.chinese import COUNTER, HAN, MEASURES
from reprise.engines.rewards.extraction.markers import HEDGE, Marked, boxes, finished, given, is_supposed, statements
from reprise.engines.rewards.extraction.thinking import after_thinking
from reprise.engines.rewards.math.equations import is_equation
from reprise.engines.rewards.math.notation import FUNCTION, tidied, with_plain_signs
from reprise.engines.rewards.math.numbers import DIGITS, TIMES_TEN, read_number

LONGEST_FINAL_ANSWER = 1000
_NUMBER = re.compile(
    # A dash right after a digit or a letter is an operator or a hyphen, not a sign.
    r"(?:(?<![\w)}])-\\?\$?)?"
    r"(?:\d+(?::\d+| : \d+)+(?!\.?\d)|"
    rf"(?:\d+ ?)?\\[dt]?frac\{{-?\d+\}}\{{\d+\}}|\d+ \d/\d\d?(?![\d.]\d|\d)|(?:{DIGITS}(?:\.\d+)?|(?<![\w.])\.\d+)"
    rf"(?:/\d+(?!\.?\d)|(?:[eE]|{TIMES_TEN})[-+]?\d{{1,3}}(?!\d)|{TIMES_TEN}\{{[-+]?\d{{1,3}}\}})?)"
    r"(?: ?\\?%| (?:percent|thousand|million|billion|trillion)\b)?",
    re.ASCII,
)
_DIGIT = re.compile(r"[0-9]")
_POWER_OF_A_UNIT = re.compile(r"(?:(?<=[ {]m|[ck]m|mm|ft|in|yd)|(?<=[a-z]{3}[sthr])|(?<=[mnst]\}))\^\{?[23]\}?")
_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$([^$\n]+)\$(?!\d)|\\\((.{1,1000}?)\\\)|\\\[(.{1,1000}?)\\\]", re.DOTALL
)
_IS_LATEX = re.compile(rf"\\(?!text|math|mbox|circ|approx|q?quad)[a-zA-Z]|\^(?!\{{?\\circ)|\b{FUNCTION}\(")
_PROSE = re.compile(rf"(?<![\\a-zA-Z])(?!(?:or|and|{FUNCTION}|inf|infinity|[pbv]?matrix)\b)[a-zA-Z]{{3,}}|[{HAN}]")
_SENTENCE_END = re.compile(rf"\.\**\s+(?=[A-Z])|。|[.!;] *(?=[{HAN}])|(?<=[\d$*)}}{HAN}]),? +(?:because|since)\b")
_SAYS_IS = re.compile(r"\banswer is\b:?\s*((?:(?!\banswer is\b).)+)", re.IGNORECASE)
_SAYS_IS_A_NUMBER = re.compile(
    r"\banswer is:? +([$*]*(?:\\\( ?)?-?(?:\\[dt]?frac\{)?\d(?:(?!\banswer is\b).)*)", re.IGNORECASE
)
_GOES_ON_IN_CHINESE = re.compile(rf"[$* ]*[,;(]? *[{HAN}]")
_CHINESE_MEASURE = re.compile(rf" ?({'|'.join(sorted(MEASURES, key=len, reverse=True))})")
_WORKING = re.compile(r"\d.*=")
_GOES_ON_IN_WORDS = re.compile(r"[$*]*[.,;:]?\s+(?:\(|[a-zA-Z]{2})")
_OR = re.compile(
    rf"[\s$*,.?(]*(?:\\\))?(?:(\w+),? +)??(?:{HEDGE} +)+(?:(?:it|is|could|might|be|even) +)*[\s$*\\(]*", re.I
)
_SEPARATOR = re.compile(r"[\s$*,;]+(?:and[\s$]+)?")
# As in `18 pens, 19 pens`, `2 hours 30 minutes` and `3 out of 4`, where the first number alone is not the answer.
_BELONGS_TO_IT = re.compile(
    rf"(?: +[a-z]+| ?[{HAN}]{{1,3}})?(?:[,;]|,? +(?:and|plus|minus|times|over|out of|to))?[\s$*]*"
)
_SIGN_IN_WORDS = re.compile(r"\b(?:negative|(?<![\w)] )minus) +(?=\$?\d)", re.IGNORECASE)
_BULLET = re.compile(r"^ *(?:[-*\N{BULLET}]|\d{1,2}[.)]) +(?=\d)", re.MULTILINE)
_BREAK = re.compile(rf"[\s。{HAN}]")
# As in `2小时行驶120千米`, where the result comes last. In `2小时30分` and `2乘以3`, the numbers belong together.
_LEADS_UP = re.compile(
    rf"[$* ]*\d[\d./%]*(?: and \d+(?=的))?[$* ]*"
    rf"(?!{COUNTER}?(?:[零又加减乘除到至][上去以]?|可能是?|[点时])?[$* ]*\d)"
    rf"[{HAN}]+(?:(?<=[后前内中里]), *[{HAN}]+)?[* ]*(?=(?:\$|\\\( ?)?-?(?:\d|\\[a-z]))"
)
_DENIES = re.compile(
    r"(?:(?:\bnot|\bcannot|n't)(?: be| equal(?: to)?)? |[大小]于(?:等于)?)[ $*]*(?:\\\( ?)?(?:[\d.]+\S? +or +)*\Z"
)
_ONLY_A_BOUND = re.compile(
    rf"[$* ]*(?:{COUNTER}? ?(?:[及或]?以[上下内]|半(?!径))|or +(?:more|less|fewer|以[上下]|更[多少大小]))"
)
_NUMBERED_STEP = re.compile(r"((?:\b(?:step|part|case|day|week|question|problem) |步骤|问题|情况)\d+:)(?=\d)", re.I)
_CLAUSE_END = re.compile(r"[,;] | \(")
_SENTENCE_WORD = re.compile(
    r"\b(?:is|are|was|were|ha[sd]|have|will|can|not|let|we|I|the|first)\b|[是有在被把先再每给了的我]", re.IGNORECASE
)
_WORD = re.compile(rf"(?<![\\a-zA-Z])(?!(?:and|per|{FUNCTION}|[pbv]?matrix)\b)[a-zA-Z]{{3,}}|[{HAN}]{{1,2}}")
_TEXT = re.compile(r"\\(?:text|mbox|math)\w*\{[^{}]*\}")
_MOST_WORDS_OF_A_VALUE = 3
_NEARBY, _LONGEST_DENIAL = 300, 25


def final_answer(response: str, *, numeric: bool, unmarked: bool = True, cut_off: bool = False) -> str | None:
    """`numeric` says that the question asks for a number, and `unmarked` that an answer without a marker counts."""
    text = _SIGN_IN_WORDS.sub("-", with_plain_signs(after_thinking(response)))
    text = _NUMBERED_STEP.sub(r"\1 ", text)  # `Step 2:5 apples` has no ratio
    found = _find(text, numeric, unmarked, cut_off)
    return (tidied(found) or None) if found and len(found) <= LONGEST_FINAL_ANSWER else None


def _find(text: str, numeric: bool, unmarked: bool, cut_off: bool) -> str | None:
    boxed = boxes(text)
    if boxed is None:
        return None
    if boxed:
        return ", ".join(given(text, [*boxed, *_afterthought(text, boxed[-1].end)], _meaning))
    said = [each for each in statements(text) if not (each.may_be_a_heading and _is_heading(each.text, numeric))]
    if cut_off:
        return _stated_before_the_cut(text, said or (_said_to_be_it(_SAYS_IS, text) if unmarked else []), numeric)
    if stated := _stood_by(text, said, numeric):
        return stated
    if not unmarked and not said:
        return None
    # After `Answer:` and a sentence without a number, the numbers of the working do not count.
    text = text[said[-1].start :] if said else text
    if numeric:
        return _stood_by(text, _said_to_be_it(_SAYS_IS_A_NUMBER, text), numeric) or _last_number(text)
    return _last_expression(text)


def _stated_before_the_cut(text: str, said: list[Marked], numeric: bool) -> str | None:
    """After `Answer:`, a sum or a sentence is more likely the first step of the working than the result."""
    direct = [each for each in finished(text, said) if _is_a_value(text, each, numeric)]
    return _stood_by(text, direct, numeric)


def _is_a_value(text: str, said: Marked, numeric: bool) -> bool:
    """Unless `answer is` leads straight to a number, it has no more words than a unit or a name has."""
    sentence = _first_sentence(said.text)
    if (numeric and _WORKING.search(sentence)) or _LEADS_UP.match(sentence):
        return False
    if _SAYS_IS_A_NUMBER.search(text, said.start, said.end):
        return True
    first = _CLAUSE_END.split(sentence, maxsplit=1)[0]
    clause = _TEXT.sub("", _FORMULA.sub("", first if _DIGIT.search(first) else sentence))
    return len(_WORD.findall(clause)) <= _MOST_WORDS_OF_A_VALUE and not _SENTENCE_WORD.search(clause)


def _said_to_be_it(pattern: re.Pattern[str], text: str) -> list[Marked]:
    return [
        Marked(each[1], each.start(), each.end())
        for each in pattern.finditer(text)
        if not is_supposed(text, each.start())
    ]


def _stood_by(text: str, said: list[Marked], numeric: bool) -> str | None:
    """What is left of the marked answers once the response's own corrections are applied."""
    stated = [each._replace(text=value) for each in said if (value := _stated(each.text, numeric))]
    return ", ".join(given(text, stated, _meaning)) if stated else None


def _first_sentence(line: str) -> str:
    return _SENTENCE_END.split(line, maxsplit=1)[0]


def _meaning(answer: str) -> object:
    answer = tidied(answer[:LONGEST_FINAL_ANSWER])
    number = None if is_equation(answer) else read_number(answer.rpartition("=")[2].strip())
    return number.value if number else answer.replace(" ", "")


def _afterthought(text: str, start: int) -> list[Marked]:
    r"""The 8 of `\boxed{7} or 8`."""
    number = _NUMBER.search(text, start, start + _NEARBY)
    is_hedge = number and _is_alternative(text[start : number.start()], text[number.end() :], bare=True)
    return [Marked(number[0], number.start(), number.end())] if number and is_hedge else []


def _is_alternative(gap: str, after: str, bare: bool = False) -> bool:
    """As in `7 or 8` and `7 pens or 8 pens`, but not in `120 minutes or 2 hours`, which is one answer."""
    match = _OR.fullmatch(gap) if len(gap) < _NEARBY else None
    if not match:
        return False
    if len({MEASURES[found[1]] for each in (gap, after) if (found := _CHINESE_MEASURE.match(each))}) == 2:
        return False
    unit = re.match(r" +([a-z]+)", after)
    return not unit or (unit[1] == match[1] if match[1] else not bare)


def _is_heading(line: str, numeric: bool) -> bool:
    """`####` also starts a heading in Markdown."""
    return bool(_PROSE.match(line)) and (numeric or " " in line)


def _stated(line: str, numeric: bool) -> str | None:
    """The answer that follows a marker, or None if a sentence does."""
    whole, line = line, _first_sentence(line)
    if len(line) > LONGEST_FINAL_ANSWER:
        return None
    while (numeric or "\\" in line) and (lead := _LEADS_UP.match(line)):
        whole, line = whole[lead.end() :], line[lead.end() :]
    if read_number(tidied(line)) or not _PROSE.search(_TEXT.sub("", line)):
        return line if not numeric or _DIGIT.search(line) or "\\" in line else None
    formula = _FORMULA.match(line)
    if formula and _ONLY_A_BOUND.match(line, formula.end()):
        return line
    if formula and not re.search(rf"\b(?:{HEDGE}|and)\b", line[formula.end() :]):
        return formula[0]
    if not numeric:
        return _last_expression(line)
    if _PROSE.match(line) and "=" in whole[len(line) :]:  # the working goes on
        return None
    line = line.rpartition("=")[2].lstrip(" *$\\")
    first = _NUMBER.match(line)
    if not first:
        return None
    if _ONLY_A_BOUND.match(line, first.end()):
        return None
    second = _NUMBER.search(line, first.end())
    gap = line[first.end() : second.start()] if second else ""
    is_joined = _SEPARATOR.fullmatch(gap) or _BELONGS_TO_IT.fullmatch(gap)
    if second and (is_joined or _is_alternative(gap, line[second.end() :])):
        return f"{first[0]}, {second[0]}"
    goes_on = any(each.match(line, first.end()) for each in (_GOES_ON_IN_WORDS, _GOES_ON_IN_CHINESE))
    return first[0] if not second or goes_on else None


def _last_number(text: str) -> str | None:
    last_digit = _DIGIT.search(text[::-1])
    if not last_digit:
        return None
    end = len(text) - last_digit.start()
    # A model that repeats itself may write no space at all. A number that is cut here is too long to count.
    start = max(text.rfind(" ", 0, max(0, end - _NEARBY)) + 1, end - 2 * LONGEST_FINAL_ANSWER)
    text = _BULLET.sub("", _POWER_OF_A_UNIT.sub("", text[start : end + _NEARBY]))
    numbers = [each for each in _NUMBER.finditer(text) if not _is_ruled_out(text, each)]
    if not numbers:
        return None
    if formula := _formula_around(text, numbers[-1]):
        return formula
    listed = [numbers.pop()]
    while numbers:
        gap = text[numbers[-1].end() : listed[0].start()]
        if _is_alternative(gap, text[listed[0].end() :]):
            return _as_list([numbers[-1], *listed])
        if not _SEPARATOR.fullmatch(gap) or gap.strip() == "*":
            break
        listed.insert(0, numbers.pop())
    return listed[-1][0] if _meet_by_chance(text, listed) else _as_list(listed)


def _is_ruled_out(text: str, number: re.Match[str]) -> bool:
    start, end = number.span()
    return bool(_DENIES.search(text, max(0, start - _LONGEST_DENIAL), start) or _ONLY_A_BOUND.match(text, end))


def _meet_by_chance(text: str, numbers: list[re.Match[str]]) -> bool:
    """As in `In 2020, 18 people came`, or where the answer follows a line of working."""
    gaps = "".join(text[one.end() : other.start()] for one, other in pairwise(numbers))
    is_after_working = "\n" in gaps and re.search("[a-zA-Z=]", text[: numbers[0].start()])
    return len(numbers) == 2 and bool(is_after_working or _GOES_ON_IN_WORDS.match(text, numbers[1].end()))


def _as_list(numbers: list[re.Match[str]]) -> str:
    return ", ".join({_meaning(number[0]): number[0] for number in numbers}.values())


def _formula_around(text: str, number: re.Match[str]) -> str | None:
    r"""The 3 of `2\sqrt{3}` is no answer by itself."""
    if not _IS_LATEX.search(text):
        return None
    around = (each[0] for each in _FORMULA.finditer(text) if each.start() < number.start() < each.end())
    word = _BREAK.split(text[: number.start()])[-1] + number[0] + _BREAK.split(text[number.end() :])[0]
    formula = next(around, word.rstrip(".,;:")).rpartition("=")[2].rpartition(r"\approx")[2]
    return formula if _IS_LATEX.search(formula) else None


def _last_expression(text: str) -> str | None:
    said = _SAYS_IS.findall(text)
    text = _first_sentence(said[-1]) if said else text.strip()
    formulas = list(_FORMULA.finditer(text))
    if formulas:
        marked = [Marked(each[0], each.start(), each.end()) for each in formulas[-2:]]
        return ", ".join(given(text, marked, _meaning))
    return text if "\n" not in text else None
