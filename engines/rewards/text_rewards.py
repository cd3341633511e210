"""The rewards that read a response as text: `exact`, `f1` and `format`."""

import re
from collections import Counter
from typing import Any

from reprise.engines.rewards import Submission, verdict
from reprise.engines.rewards.latex import with_plain_signs
from reprise.engines.rewards.markers import boxes, finished, given, statements
from reprise.engines.rewards.thinking import after_thinking
from reprise.engines.rewards.words import words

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
