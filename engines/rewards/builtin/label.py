"""The `label` reward: classification."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import lru_cache

from reprise.artifacts.recipe.sections.reward import Part
from reprise.engines.rewards.base import BaseReward, RewardResult, Submission, alternatives, verdict
from reprise.engines.rewards.extraction.chinese import UNSPACED
from reprise.engines.rewards.extraction.markers import is_supposed
from reprise.engines.rewards.extraction.thinking import after_thinking

_LONGEST_RESPONSE = 10_000
_DECORATION = " \t\r\n\"'`*_.!()[]\u201c\u201d\u201e\u2018\u00ab\u00bb。「」『』【】"
# A hyphen at either end is part of the label, as in `-1` and `A-`.
_SEPARATOR = re.compile(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])")
_LETTER = rf"[^\W_{UNSPACED}]"
# Not within a word, a name such as `card_balance`, `C++`, or a number such as `-1.5`.
_BOUNDARY = (
    rf"(?!(?<={_LETTER})(?:[_'-]?{_LETTER}|[+#]))(?!(?<={_LETTER}[_'-]){_LETTER})"
    r"(?!(?<=\d)[.,]\d)(?!(?<=[-.])\d)(?!(?<=\d,)\d)"
)
_NEGATION_BEFORE = re.compile(
    r"(?:\b(?:not|no|non|never|neither|nor|cannot|(?:rather|other) than|instead of|anything but)\b|n't\b"
    r"|不是|不属于|不算|不像|并非|没有)[^.,;:!?\n。]*\Z|[不非无没][太很够]?\W?\Z|\bnot:\W*\Z"
)
_NEGATION_AFTER = re.compile(
    r"""[ "'`*]*(?:(?:is|would be) (?:not|wrong|incorrect)\b|(?:is|does)n't|does not\b"""
    r"|\? *no\b|では(?:な|あり)|じゃな)"
)
_NEGATION_REACH = 80
_FIRST_SENTENCE = re.compile(r"(.+?)(?:\n|。|[.!]\W*\s|,? (?:because|since) )")
_LEAD_IN = re.compile(r"^[^:]{0,40}:|^.{0,40}?\b(?:answer|label|intent|class|category|sentiment) is\b|^.{0,20}?[是为]")


class LabelReward(BaseReward):
    """1 if the response names the right label and no other, whatever its case and separators."""

    def __init__(self, options: Part) -> None:
        super().__init__(options)
        self._labels = {label_key(label): label for label in options.labels}
        self._pattern = lru_cache(maxsize=4096)(self._compile)

    def __call__(self, submission: Submission) -> RewardResult:
        golds = {key: gold for gold in alternatives(submission.answer) if (key := label_key(gold))}
        said = after_thinking(submission.response).lstrip()
        if not golds or len(said.rstrip()) > _LONGEST_RESPONSE:
            return verdict(False)
        if submission.cut_off and not (self._labels and self._has_stated_one(said, golds)):
            return verdict(False)
        text = _folded(said)
        mentions = list(_outermost(self._pattern(frozenset(golds.keys() - self._labels.keys())).finditer(text)))
        if not self._labels and not (mentions and _stands_alone(text, *mentions[0])):
            # Without a final answer, a wrong response would have no say in a majority vote.
            return verdict(False, label_key(said).strip(_DECORATION) or None)
        named = {label_key(text[start:end]) for start, end in mentions}
        if len(named) != 1 or any(_is_negated(text, *mention) for mention in mentions):
            return verdict(False)
        (key,) = named
        return verdict(key in golds, golds.get(key) or self._labels.get(key))

    def accepts(self, answer: str) -> bool:
        golds = alternatives(answer)
        return any(0 < len(gold.strip()) <= _LONGEST_RESPONSE and after_thinking(gold) == gold for gold in golds)

    def _has_stated_one(self, said: str, golds: Collection[str]) -> bool:
        """In a finished first sentence that is the label alone, or that gives it: `Intent: X`, `The label is X`."""
        first = _FIRST_SENTENCE.match(_folded(said))
        if not first or is_supposed(first[1], len(first[1])):
            return False
        keys = {label_key(each.strip(_DECORATION)) for each in (first[1], _LEAD_IN.sub("", first[1], count=1))}
        return any(key in self._labels or key in golds for key in keys)

    def _compile(self, unlisted_golds: frozenset[str]) -> re.Pattern[str]:
        keys = sorted({*self._labels, *unlisted_golds}, key=len, reverse=True)
        spellings = "|".join(r"[\s_-]+".join(map(re.escape, key.split(" "))) for key in keys)
        return re.compile(rf"{_BOUNDARY}(?=({spellings}){_BOUNDARY})")  # a lookahead, since labels may overlap


def label_key(label: str) -> str:
    """Equal for all spellings of a label."""
    key = _SEPARATOR.sub(" ", _folded(label).strip())
    return key.rstrip(".。 ") or key


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").replace("\u2212", "-")


def _outermost(matches: Iterator[re.Match[str]]) -> Iterator[tuple[int, int]]:
    """`bill balance` does not name `balance` too."""
    reached = 0
    for match in matches:
        if match.end(1) > reached:
            reached = match.end(1)
            yield match.span(1)


def _stands_alone(text: str, start: int, end: int) -> bool:
    return not (text[:start] + text[end:]).strip(_DECORATION)


def _is_negated(text: str, start: int, end: int) -> bool:
    before = _NEGATION_BEFORE.search(text, max(0, start - _NEGATION_REACH), start)
    return bool(before or _NEGATION_AFTER.match(text, end))
