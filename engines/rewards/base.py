"""A response to be graded, its grade, and a row's right answers."""

import json
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from reprise.artifacts.redaction import without_secrets

# JOINED: Rewards: a score for a response, and whether it is right.
_LONGEST_TEXT, _LONGEST_IN_A_LOG, _LONGEST_TRACEBACK = 500, 2000, 10_000
_LARGEST_FLOAT32 = 3.4e38


class Submission(NamedTuple):
    """All that a reward can know."""

    response: str
    answer: str
    prompt: str = ""
    source: str = ""
    columns: str = "{}"
    """The row's other columns, as a JSON object."""
    cut_off: bool = False


RewardFunction = Callable[[Submission], Any]
"""Gives what `graded` reads, or an awaitable of it."""


class Grade(NamedTuple):
    """It has a reward or an error, never both."""

    reward: float | None
    error: str | None = None
    right: bool = False
    final_answer: str | None = None
    """In a normal form, so that equal answers compare equal."""
    parts: dict[str, float] | None = None
    """Of a sum: each part's score, before its weight. If `f1` decides, it has `problems.F1_PART` too."""


def verdict(right: bool, final_answer: str | None = None) -> dict[str, Any]:
    return {"score": float(right), "right": right, "final_answer": final_answer}


def graded(who: str, result: Any, right_from: float = 1) -> Grade:
    """`result` is a score, or a mapping that has one. verl's functions call `right` `acc`."""
    fields = result if isinstance(result, Mapping) else {"score": result}
    score = _number(fields.get("score", fields.get("reward")))
    if score is None:
        return Grade(None, readable(f"{who} returned {result!r}, not a finite number or a mapping with one as `score`"))
    stated = fields.get("right", fields.get("acc"))
    accuracy = score >= right_from if stated is None else _number(stated)
    if accuracy is None:
        return Grade(None, readable(f"{who} returned {result!r}, where `right` or `acc` must be true or false"))
    final_answer = fields.get("final_answer")
    return Grade(score, None, accuracy >= 1, None if final_answer is None else _storable(str(final_answer)))


def failed(who: str, error: BaseException) -> Grade:
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return Grade(None, readable(f"{who} raised {type(error).__name__}: {error}") + place)


def _number(result: Any) -> float | None:
    value = result.item() if getattr(result, "shape", None) == () else result  # NumPy's and torch's scalars
    value = float(value) if isinstance(value, Decimal) else value
    is_finite = isinstance(value, int | float | Fraction) and -_LARGEST_FLOAT32 < value < _LARGEST_FLOAT32
    return float(value) if is_finite else None


def _storable(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_TEXT].encode(errors="replace").decode()


def readable(text: str) -> str:
    """An error's text on one line. Secrets go first, since half of one would not be recognised."""
    return _storable(_shortened(" ".join(without_secrets(text).split()), _LONGEST_TEXT))


def print_traceback(error: BaseException) -> None:
    parts = [_shortened(without_secrets(each), _LONGEST_IN_A_LOG) for each in traceback.format_exception(error)]
    print(_shortened("".join(parts), _LONGEST_TRACEBACK), file=sys.stderr)


def _shortened(text: str, length: int) -> str:
    """Without its middle: the cause is mostly at one end."""
    if len(text) <= length:
        return text
    kept = (length - 40) // 2
    return f"{text[:kept]} [{len(text) - 2 * kept:,} characters left out] {text[-kept:]}"


# JOINED: A row with several right answers, which has them as a JSON list of strings.
def alternatives(answer: str) -> list[str]:
    """Any other list, such as the interval `[1, 2]`, is one answer."""
    if answer.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            if (items := json.loads(answer)) and all(isinstance(each, str) for each in items):
                return items
    return [answer]


def best_of(reward: RewardFunction, submission: Submission) -> dict[str, Any]:
    results = (reward(submission._replace(answer=gold)) for gold in alternatives(submission.answer))
    return max(results, key=lambda result: result["score"])
