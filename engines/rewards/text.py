"""The rewards that read a response as text: `exact`, `f1` and `format`."""

import re
import string
import unicodedata
from collections import Counter
from typing import Any

from reprise.engines.rewards.base import Submission, verdict
from reprise.engines.rewards.extraction.markers import boxes, finished, given, statements
from reprise.engines.rewards.extraction.thinking import after_thinking
from reprise.engines.rewards.math.notation import with_plain_signs

# JOINED: The words of a text, as SQuAD's evaluation finds them.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
"""For a character class: Thai, Lao, Chinese, Japanese and Korean, where spaces do not mark off words."""
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_ARTICLES = frozenset(("a", "an", "the"))


def words(text: str) -> list[str]:
    """Without case, punctuation and articles. In a script without spaces, each character is a word."""
    text = unicodedata.normalize("NFKC", text).casefold()
    marks = [each for each in set(text) if each in string.punctuation or unicodedata.category(each).startswith("P")]
    return [word for word in _WORD.findall(text.translate(dict.fromkeys(map(ord, marks)))) if word not in _ARTICLES]


# JOINED: The rewards that read a response as text: `exact`, `f1` and `format`.
# A match must not depend on where the response was cut, as one of `7$` does.
_WAYS_TO_GO_ON = ("", "0", "a", " .")


def exact(submission: Submission) -> dict[str, Any]:
    said = _whole(submission).strip()
    return verdict(bool(said) and said == submission.answer.strip(), said or None)


def f1(submission: Submission) -> dict[str, Any]:
    said, gold = _whole(submission), submission.answer
    given, wanted = Counter(words(said)), Counter(words(gold))
    if not wanted:  # only articles or punctuation, as in `A`
        given, wanted = Counter(said.casefold().split()), Counter(gold.casefold().split())
    return {"score": 2 * (given & wanted).total() / max(1, given.total() + wanted.total())}


def _whole(submission: Submission) -> str:
    """Where the whole response is the answer, one that was cut off has given none."""
    return "" if submission.cut_off else after_thinking(submission.response)


def has_format(pattern: str | None, submission: Submission) -> dict[str, Any]:
    if pattern is not None:
        endings = _WAYS_TO_GO_ON if submission.cut_off else ("",)
        return verdict(all(re.search(pattern, submission.response + each, re.DOTALL) for each in endings))
    text = with_plain_signs(after_thinking(submission.response))
    marked = boxes(text)
    if marked == []:
        marked = [each for each in statements(text) if not (each.may_be_a_heading and re.match(r"\D+ ", each.text))]
        marked = finished(text, marked) if submission.cut_off else marked
    return verdict(bool(marked and len(given(text, marked, str)) == 1))
