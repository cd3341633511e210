"""Numbers that are equal for prompts that are alike. They hold within one process only."""

import json
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache

from reprise.artifacts.data.messages import Message, PromptTemplate, asked_in

_IGNORED = b" \t\n\r.,?!'\"$"
_IGNORED_BEYOND_ASCII = re.compile("[\u2018\u2019\u201c\u201d\u3001\u3002]")
# What makes another number: 1.5, 5! and (1, 5) are not 15 or 5, while 1,000 is 1000.
_POINT = re.compile(rb"\.(?<![a-z]\.)(?=\d)")
_FACTORIAL = re.compile(rb"!(?<=\d!)")
_BETWEEN_NUMBERS = re.compile(rb"(\d)(?!,\d{3}(?!\d))[\s,]+(?=\d)")
_DECIMAL = re.compile(r"(-?(?:\d{1,3}(?:,\d{3})+|\d*))(?:\.(\d*?)0*)?")
_FEWEST_PROMPTS = 5
_SHORTEST_PASSAGE = 20


def wording_of(messages: Sequence[Message]) -> bytes:
    """Without system messages, letter case, spaces, and the punctuation that is no mathematics."""
    return _plain(asked_in(messages))


def _plain(text: str) -> bytes:
    if not text.isascii():
        text = _IGNORED_BEYOND_ASCII.sub("", unicodedata.normalize("NFKC", text))
    marked = _FACTORIAL.sub(b"\x02", _POINT.sub(b"\x01", text.lower().encode()))
    return _BETWEEN_NUMBERS.sub(b"\\1\x03", marked).translate(None, _IGNORED)


@lru_cache(maxsize=16)
def system_key(text: str) -> int:
    """0 without a system message."""
    return hash(_plain(text))


def answer_key(answer: str) -> int:
    """01200, 1,200 and 1200.00 are no conflict. Nor are case, spaces, and the order of fields or answers."""
    if answer.startswith(("{", '["')):
        with suppress(ValueError, RecursionError):
            value = json.loads(answer)
            answer = json.dumps(sorted(map(str, value)) if isinstance(value, list) else value, sort_keys=True)
    elif not answer.isdigit() and (number := _DECIMAL.fullmatch(answer)):
        answer = number[1].replace(",", "") + (f".{number[2]}" if number[2] else "")
    return hash(answer.casefold().replace(" ", "").lstrip("0"))


class Instructions:
    """What all prompts of a file start and end with. Sets wrap the same problem in different instructions."""

    def __init__(self, wordings: Sequence[bytes], template: PromptTemplate | None) -> None:
        self._template = [_plain(each) for each in (template.ends if template else ("", ""))]
        problems = set(map(self._without_template, wordings))
        self._before = _common_start(problems)
        self._after = _common_start({each[::-1] for each in problems})[::-1]

    def removed_from(self, wording: bytes) -> bytes:
        wording = self._without_template(wording)
        problem = wording.removeprefix(self._before).removesuffix(self._after)
        return problem if len(problem) >= _SHORTEST_PASSAGE else wording

    def _without_template(self, wording: bytes) -> bytes:
        return wording.removeprefix(self._template[0]).removesuffix(self._template[1])


def _common_start(wordings: Collection[bytes]) -> bytes:
    if len(wordings) < _FEWEST_PROMPTS:
        return b""
    start = os.path.commonprefix(list(wordings)) or b""  # noqa: RUF071 (these are no paths)
    return start if len(start) >= _SHORTEST_PASSAGE else b""
