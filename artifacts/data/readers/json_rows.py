"""Rows of JSON: in an array, or one after another. Either is found under both extensions.

PyArrow's reader takes no array, refuses a column of both numbers and text, and turns 1.50 into 1.5.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from reprise.artifacts.data.readers.rows import (
    MAX_COLUMNS,
    MAX_NESTING,
    MAX_ROW_SIZE,
    Row,
    is_too_deep,
    place_of,
    too_deep,
    too_large,
    too_wide,
)
from reprise.artifacts.errors import InputError

# Files joined with `cat` keep their byte-order marks.
_ROW_START = re.compile(r"[^\s,\ufeff\x1a]")
_MOST_INVALID_LINES = 1000
_LONGEST_TOKEN = 12
_NOT_AN_OBJECT = 'a row must be an object, such as {"question": "...", "answer": "..."}'


class WrittenFloat(float):
    """A number whose `str` is as it was written: 1.50 is not 1.5 to a reward that compares text."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=lambda _: None)


def json_rows(blocks: Iterator[str], file: Path) -> Iterator[Row]:
    text, position, line, has_more = "", 0, 1, True
    in_array, number, invalid = False, 0, 0
    while True:
        found = _ROW_START.search(text, position)
        start = found.start() if found else len(text)
        line += text.count("\n", position, start)
        if has_more and len(text) - start <= MAX_ROW_SIZE:
            (text, has_more), position = _topped_up(text[start:], blocks), 0
            continue
        if not found:
            break
        if found[0] == ("]" if in_array else "["):
            in_array, number, position = not in_array, 0, start + 1
            continue
        number += in_array
        try:
            value, position = DECODER.raw_decode(text, start)
        except RecursionError:
            raise too_deep(place_of(file, line, number)) from None
        except ValueError as error:
            cause, position, invalid = _cause(error, text, start), _end_of_line(text, start), invalid + 1
            if (position - start > MAX_ROW_SIZE and not in_array) or cause is None:
                raise too_large(place_of(file, line, number)) from None
            # Where a row has several lines, there is no telling where the next one starts.
            if in_array or text[start:position].strip() == "{" or invalid > _MOST_INVALID_LINES:
                line += text.count("\n", start, getattr(error, "pos", start))
                raise InputError(f"{place_of(file, line, number)}: not valid JSON ({cause}). Fix it.") from None
            yield Row(line, 0, {}, f"not valid JSON ({cause})")
            continue
        if position - start > MAX_ROW_SIZE:
            raise too_large(place_of(file, line, number))
        if _has_many_brackets(text, start, position) and is_too_deep(value):
            raise too_deep(place_of(file, line, number))
        if isinstance(value, dict) and len(value) > MAX_COLUMNS:
            raise too_wide(place_of(file, line, number))
        yield Row(line, number, value) if isinstance(value, dict) else Row(line, number, {}, _NOT_AN_OBJECT)
        if text.find("\n", start, position) >= 0:
            line += text.count("\n", start, position)
    if in_array:
        raise InputError(f"{file}, line {line}: the file ends before its array does. Download or write it again.")


def _has_many_brackets(text: str, start: int, end: int) -> bool:
    if text.find("{", start + 1, end) < 0 and text.find("[", start, end) < 0:  # far quicker than counting
        return False
    return text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING


def _topped_up(rest: str, blocks: Iterator[str]) -> tuple[str, bool]:
    """Enough for the largest row, and whether the file has more."""
    parts, size = [rest], len(rest)
    for block in blocks:
        parts.append(block)
        size += len(block)
        if size > 2 * MAX_ROW_SIZE:
            return "".join(parts), True
    return "".join(parts), False


def _cause(error: ValueError, text: str, start: int) -> str | None:
    """None if the row only goes on beyond the text that is held."""
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits"
    is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_TOKEN
    return None if is_cut and len(text) - start > MAX_ROW_SIZE else error.msg.removesuffix(" at")


def _end_of_line(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end
