"""Deduplication keys, and the hash by which `share` and `limit` choose rows.

Reprise has three notions of "the same problem", and none can stand in for another:

- `wording_of` finds duplicates and overlap, and so drops rows. It keeps the punctuation that makes another number.
  Its keys use Python's quick `hash`, so they hold within one process only.
- `position_of` decides a row's side of a held-out split. It must give the same number in every process and release,
  so it can never be refined. It ignores more punctuation, which only makes more rows stay together. Evaluation takes
  the low end of its range, validation the high end, and training's `limit` the middle.
- `formats.problems.problem_of` groups scored responses. It needs the same rendered prompt and answer, since rows that
  differ in case or instructions are different questions to the model.
"""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from reprise.artifacts.data.parsing.messages import Message, PromptTemplate, asked_in, system_in

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]
Positions = NDArray[np.float64]
End = Literal["low", "middle", "high"]

_IGNORED_BYTES = b" \t\n\r.,?!'\"$"
_IGNORED_BEYOND_ASCII = re.compile("[\u2018\u2019\u201c\u201d\u3001\u3002]")
# What makes another number: 1.5, 5! and (1, 5) are not 15 or 5, while 1,000 is 1000.
_POINT = re.compile(rb"\.(?<![a-z]\.)(?=\d)")
_FACTORIAL = re.compile(rb"!(?<=\d!)")
_BETWEEN_NUMBERS = re.compile(rb"(\d)(?!,\d{3}(?!\d))[\s,]+(?=\d)")
_DECIMAL = re.compile(r"(-?(?:\d{1,3}(?:,\d{3})+|\d*))(?:\.(\d*?)0*)?")
_FEWEST_PROMPTS = 5
_SHORTEST_PASSAGE = 20
# Brackets and operators count, since some tasks differ in nothing else. A change here moves rows to the other side.
_IGNORED = re.compile(r"[\s.,;:?!'\"`$_\-\xa1\xab\xbb\xbf\u2010-\u2027\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]+")


def wording_of(messages: Sequence[Message]) -> bytes:
    """The prompt without system messages, letter case, spaces, and punctuation that has no mathematical meaning."""
    return _plain(asked_in(messages))


def _plain(text: str) -> bytes:
    if not text.isascii():
        text = _IGNORED_BEYOND_ASCII.sub("", unicodedata.normalize("NFKC", text))
    marked = _FACTORIAL.sub(b"\x02", _POINT.sub(b"\x01", text.lower().encode()))
    return _BETWEEN_NUMBERS.sub(b"\\1\x03", marked).translate(None, _IGNORED_BYTES)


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


def position_of(messages: Sequence[Message], image_digests: str, with_system: bool = False) -> float:
    """The prompt's stable hash, as a number from 0 to 1."""
    text = system_in(messages) + asked_in(messages) if with_system else asked_in(messages)
    digest = hashlib.sha256((_IGNORED.sub("", text.casefold()) + image_digests).encode()).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def distances(positions: Positions, end: End) -> Positions:
    return {"low": positions, "high": 1 - positions, "middle": np.abs(positions - 0.5)}[end]


def share_of(distance: Positions, labels: Numbers, share: float, free: Mask) -> Mask:
    """The `free` rows that a `share` takes. A label with 1/share prompts or more gives some of its rows, never all."""
    taken = free & (distance < share)
    nearest, farthest = [], []
    for rows in _by_label(labels):
        own = distance[rows[free[rows]]]
        if len(np.unique(distance[rows])) * share >= 1 - 1e-9 and len(own):
            if own.max() < share:
                farthest.append(own.max())
            elif own.max() > own.min() >= share:
                nearest.append(own.min())
    # By the hash, so that rows with the same prompt stay together.
    return free & (taken | np.isin(distance, nearest)) & ~np.isin(distance, farthest)


def ranks_of(distance: Positions, labels: Numbers, prompts: Numbers) -> Numbers:
    """A `limit` takes the rows of a lower rank: the nearest of each label, and then the nearest of all.

    The rows of one prompt share a rank.
    """
    order = np.argsort(distance, kind="stable")
    is_later = np.ones(len(order), bool)
    is_later[np.unique(labels[order], return_index=True)[1]] = False
    order = order[np.argsort(is_later, kind="stable")]
    _, first, prompt_of = np.unique(prompts[order], return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[prompt_of][np.argsort(order)]


def _by_label(labels: Numbers) -> Iterator[Numbers]:
    order = np.argsort(labels, kind="stable")
    return iter(np.split(order, np.flatnonzero(np.diff(labels[order])) + 1))
