"""The `json` reward: structured output, compared field by field."""

import json
import re
from collections.abc import Iterator
from typing import Any

from reprise.engines.rewards.base import BaseReward, RewardResult, Submission, alternatives, verdict
from reprise.engines.rewards.extraction.thinking import after_thinking

_Container = dict[str, Any] | list[Any]
_FieldPath = tuple[str | int, ...]

_LONGEST_RESPONSE = 200_000
_DEEPEST = 50
# Other brackets are prose. A list of objects is found whole, so that its first does not pass for all of it.
_OBJECT = re.compile(r'\{\s*["}]|\[\s*\{')
_OBJECT_OR_LIST = re.compile(r'\{\s*["}]|\[\s*(?:[-\d"\[\]{]|true|false|null)')


class JsonReward(BaseReward):
    """The share, from 0 to 1, of a JSON object's or list's fields that the response has right."""

    def __call__(self, submission: Submission) -> RewardResult:
        text = after_thinking(submission.response)
        results: list[RewardResult] = []
        for gold in _golds(submission.answer):
            given = _only_value(text, _OBJECT if isinstance(gold, dict) else _OBJECT_OR_LIST)
            if given is not None:
                wanted, found = dict(_fields(gold)), dict(_fields(given))
                share = len(wanted.items() & found.items()) / len(wanted.keys() | found.keys())
                results.append({"score": share, "right": share == 1, "final_answer": _canonical(given)})
        return max(results, key=lambda result: result["score"], default=verdict(False))

    def accepts(self, answer: str) -> bool:
        return bool(_golds(answer))


def _golds(answer: str) -> list[_Container]:
    """A list of strings is several answers if they are JSON themselves, and otherwise the one answer."""
    golds = [gold for each in alternatives(answer) if (gold := _whole_value(each)) is not None]
    return golds or [gold for gold in [_whole_value(answer)] if gold is not None]


def _whole_value(text: str) -> _Container | None:
    value, end = _value_at(text := text.strip(), 0)
    return value if end == len(text) else None


def _only_value(text: str, opening: re.Pattern[str]) -> _Container | None:
    first = opening.search(text) if len(text) <= _LONGEST_RESPONSE else None
    if not first:
        return None
    value, end = _value_at(text, first.start())
    return None if opening.search(text, end) else value


def _value_at(text: str, start: int) -> tuple[_Container | None, int]:
    try:
        value, end = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start
    is_sound = isinstance(value, dict | list) and _is_shallow(value, _DEEPEST)
    return value if is_sound else None, end


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key has two values")
    return fields


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _is_shallow(value: Any, levels: int) -> bool:
    return levels > 0 and all(_is_shallow(child, levels - 1) for _, child in _children(value))


def _fields(value: Any, path: _FieldPath = ()) -> Iterator[tuple[_FieldPath, str]]:
    """Values are compared as JSON text, since in Python `True == 1`."""
    if not (children := _children(value)):
        yield path, _canonical(value)
    for key, child in children:
        yield from _fields(child, (*path, key))


def _children(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ())


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)
