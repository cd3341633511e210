"""The row that every format's reader yields, and the size limits that they all enforce."""

from pathlib import Path
from typing import Any, NamedTuple

from reprise.artifacts.errors import InputError

MAX_ROW_SIZE = 8 << 20
"""In characters of a text file, or bytes of Parquet. That is about two million tokens."""
MAX_NESTING = 64
MAX_COLUMNS = 1000
MAX_UNPACKING = 1000
"""A file may unpack to so many times its size, or else to `ALWAYS_UNPACKED` bytes."""
ALWAYS_UNPACKED = 256 << 20
MOST_WORDS_OF_A_NAME = 4
"""A cell with more words is data, not a column's name."""


class Row(NamedTuple):
    line: int
    """Where it starts, or 0 in a file that has no lines."""
    number: int
    """From 1, or 0 where the line says enough."""
    columns: dict[str, Any]
    problem: str = ""
    """Why it cannot be read."""


class UnpackLimit:
    """Counts the bytes that a file unpacks to, and refuses a decompression bomb."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._left = max(ALWAYS_UNPACKED, MAX_UNPACKING * file.stat().st_size)

    def add(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise InputError(
                f"{self._file} unpacks to more than the limit of {MAX_UNPACKING:,} times its size. Look for rows of "
                f"over {MAX_ROW_SIZE >> 20} MiB or endless repeats. If it is valid, save it as plain JSON Lines."
            )


def place_of(file: Path | str, line: int, number: int = 0) -> str:
    return f"{file}{f', line {line}' if line else ''}{f', row {number}' if number else ''}"


def too_large(place: str) -> InputError:
    return InputError(f"{place}: the row is larger than the limit of {MAX_ROW_SIZE >> 20} MiB. Shorten or remove it.")


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: nested too deeply, beyond the limit of {MAX_NESTING} levels. Flatten or remove it.")


def too_wide(place: str) -> InputError:
    return InputError(f"{place}: there are more than the limit of {MAX_COLUMNS:,} columns. Keep those that you need.")


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True
