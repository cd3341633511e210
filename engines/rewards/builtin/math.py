"""The `math` reward: compares a response's final answer with the gold. The `math` package reads both."""

import re

from reprise.engines.rewards.base import PerGoldReward, RewardResult, Submission, verdict
from reprise.engines.rewards.extraction.chinese import asked_scale, written_scale
from reprise.engines.rewards.extraction.markers import boxes
from reprise.engines.rewards.math.equations import is_equation, names_a_quantity, works_out_a_quantity
from reprise.engines.rewards.math.final_answer import LONGEST_FINAL_ANSWER, final_answer
from reprise.engines.rewards.math.notation import INEQUALITY, SET_BUILDER, tidied, without_text_commands
from reprise.engines.rewards.math.numbers import Number, read_number

_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")
_MOST_WORDS = 20
_ONE_VALUE = re.compile(r"(?:(?!\bor\b|\band\b|\\[lgn]e|\\in(?!t|fty))[^,;<>!])*(?:=|\\approx)([^=]+)")
_NAME = re.compile(r"\(?([^\W\d_]+(?:[ '-][^\W\d_]+)*)\)?")
# Between digits, a space tells `1, 000` from `1,000`, and `1 2` from `12`.
_IDLE_SPACE = re.compile(r"(?<![\d,]) | (?!\d)")
_BASE = re.compile(r"\d_\{?(\d+)\}?$")
_CLOCK = re.compile(r"(\d\d?):(\d\d) ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
_RATIO = re.compile(r"\d+(?::\d+)+")
_LISTED_SET = re.compile(r"\\\{(?!.*(?:\||:|\\mid|\\vert)).*")
_SPELLINGS = {
    **{rf"\{name}{ending}": rf"\{name}" for name in ("le", "ge", "ne") for ending in ("qslant", "q")},
    **{rf"\mathbb{{{name}}}": name for name in "NZQRC"},
    r"\mid": "|",
}
_SPELLING = re.compile("|".join(map(re.escape, _SPELLINGS)))
_SENTENCES = re.compile(r"[\w$]\. +[A-Z][a-z]* [a-z]+ ")
_USUAL_NUMBER = re.compile(r"-?[0-9]{1,100}(?:\.[0-9]{1,100})?")


class MathReward(PerGoldReward):
    r"""1 if the final answer, in `\boxed{}` or after a marker such as `Answer:`, equals the right answer."""

    def load(self) -> None:
        # SymPy is slow to import. Here, checking the golds does without it, and it counts towards no timeout.
        from reprise.engines.rewards.math import symbolic

        self._symbolic = symbolic

    def grade(self, submission: Submission) -> RewardResult:
        gold = _gold(submission.answer)
        value = _right_side(gold) if gold and is_equation(gold) and names_a_quantity(gold, submission.prompt) else gold
        numeric = bool(value and (_number(value) or _RATIO.fullmatch(value)))
        unmarked = self.options.last_number != "never"
        given = final_answer(submission.response, numeric=numeric, unmarked=unmarked, cut_off=submission.cut_off)
        if given is None:
            return verdict(False)
        if gold and "=" not in gold and is_equation(given) and works_out_a_quantity(given, submission.prompt):
            given = _right_side(given)
        if (
            gold
            and value
            and (self._same(gold if "=" in given else value, given) or _same_in_its_unit(value, given, submission))
        ):
            return verdict(True, self._normal_form(value))
        return verdict(False, self._normal_form(given))

    def accepts_gold(self, gold: str) -> bool:
        """Whether it would be found again if a response gave it in a box."""
        if _USUAL_NUMBER.fullmatch(gold):
            return True
        tidy = _gold(gold)
        given = tidy and final_answer(rf"\boxed{{{tidy}}}", numeric=False)
        return bool(tidy and given and _letters(tidy) == _letters(given))

    def _same(self, gold: str, given: str) -> bool:
        if _letters(gold) == _letters(given):
            return True
        if any(is_equation(a) and "=" not in b and not SET_BUILDER.fullmatch(a) for a, b in _both_ways(gold, given)):
            return False  # Math-Verify would take the right side for the whole
        bases = {match[1] for each in (gold, given) if (match := _BASE.search(each))}
        if len(bases) > 1:  # Math-Verify drops them
            return False
        one, other = (_CLOCK.fullmatch(without_text_commands(each)) for each in (gold, given))
        if one and other:  # to Math-Verify they are ratios
            halves = {each[3].lower() for each in (one, other) if each[3]}
            return (int(one[1]), one[2]) == (int(other[1]), other[2]) and len(halves) < 2
        if any(a.startswith("(") and _LISTED_SET.fullmatch(b) for a, b in _both_ways(gold, given)):
            return False  # it would take a pair for a set
        # Two equations must agree on both sides.
        wanted, found = (None, None) if "=" in gold and "=" in given else (_number(gold), _number(given))
        if wanted and found:
            return wanted.equals(found)
        if _is_prose(gold) or _is_prose(given):
            return False
        expressions = wanted or self._symbolic.read_expression(gold), found or self._symbolic.read_expression(given)
        if any(each is None for each in expressions):
            return False
        if INEQUALITY.search(gold + given) and self._symbolic.is_range_and_list(*expressions):
            return False  # it would take `1, 2` for `1 < x < 2`
        return self._symbolic.same_expression(*expressions)

    def _normal_form(self, answer: str) -> str:
        if number := _number(answer):
            return str(number.value)
        expression = None if _is_prose(answer) or _BASE.search(answer) else self._symbolic.read_expression(answer)
        return (expression is not None and self._symbolic.normal_form(expression)) or _letters(answer)


def _right_side(equation: str) -> str:
    return value[1].strip() if (value := _ONE_VALUE.fullmatch(equation)) else equation


def _same_in_its_unit(gold: str, given: str, submission: Submission) -> bool:
    """Where the problem counts in 万元, one side may have left that out: `120` is then `120万元`."""
    asked = asked_scale(submission.prompt)
    scale = written_scale(submission.answer, in_a_unit=not asked)
    if not (scale or asked) or not (wanted := _number(gold)) or not (found := _number(given)):
        return False
    if scale:
        return not found.unit.measure and wanted.equals(found.times(scale))
    return bool(asked and written_scale(submission.response) and found.equals(wanted.times(asked)))


def _both_ways(one: str, other: str) -> tuple[tuple[str, str], ...]:
    return (one, other), (other, one)


def _gold(answer: str) -> str | None:
    """A worked solution stands for the answer that it marks. Without one, it is no answer."""
    if boxed := boxes(answer):
        answer = boxed[-1].text
    answer = answer.rpartition("####")[2]
    is_short = len(answer) <= LONGEST_FINAL_ANSWER and len(_WORD.findall(answer)) <= _MOST_WORDS
    return tidied(answer) if is_short and not _SENTENCES.search(answer) else None


def _number(answer: str) -> Number | None:
    if answer.startswith("{") and answer.endswith("}"):  # what a box within a box leaves
        answer = answer[1:-1]
    if answer.startswith(r"\text{"):
        answer = without_text_commands(answer)
    if is_equation(answer):
        return None
    value = _ONE_VALUE.fullmatch(answer) if "=" in answer or answer.startswith(r"\approx") else None
    return read_number(value[1].strip() if value else answer)


def _is_prose(answer: str) -> bool:
    """To Math-Verify, a word is a product of letters, so that `east` would equal `seat`."""
    name = _NAME.fullmatch(without_text_commands(answer))
    return bool(name and len(name[1]) > 2 + name[1].islower() and name[1].lower() != "infinity")


def _letters(answer: str) -> str:
    """The answer as text, where a name's case and brackets do not matter."""
    plain = _SPELLING.sub(lambda match: _SPELLINGS[match[0]], without_text_commands(answer))
    name = _NAME.fullmatch(plain)
    return name[1].lower() if name else _IDLE_SPACE.sub("", " ".join(plain.split()))
