"""Rows of CSV and TSV, as programs and spreadsheets write them. Every cell stays text.

PyArrow's reader knows no line numbers, and lets a quote that is never closed swallow the rows after it.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from reprise.artifacts.data.readers.rows import (
    MAX_COLUMNS,
    MAX_ROW_SIZE,
    MOST_WORDS_OF_A_NAME,
    Row,
    place_of,
    too_large,
    too_wide,
)
from reprise.artifacts.errors import InputError

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 50
_CHARACTERS_SEARCHED = 1 << 16
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")
_BLANK = _DELIMITERS + " \xa0\ufeff\x1a"


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    is_spaced: bool
    """Whether a space follows each delimiter, and so is no part of a cell."""


def delimited_rows(blocks: Iterator[str], file: Path, known: Collection[str], notes: list[str]) -> Iterator[Row]:
    """`known` are names, in lower case, by which the header is told from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))
    lines = chain.from_iterable(_lines(blocks, file))
    start = list(islice(lines, _LINES_SEARCHED))
    header = _find_header(start, known)
    if header is None:
        return
    if any(line.strip(_BLANK + "\n") and not line.startswith("sep=") for line in start[: header.line - 1]):
        notes.append(f"{file}: the header is on line {header.line}. What stands above it is taken for a title.")
    header = header._replace(cells=_split(start[header.line - 1], header.delimiter))
    width = max(place for place, cell in enumerate(header.cells, 1) if cell.strip())
    if width > MAX_COLUMNS:
        raise too_wide(place_of(file, header.line))
    heading, watches_commas = _names(header, file)[:width], header.delimiter == ";"
    watches_quotes = header.delimiter == "\t"
    for line, cells in _cells(chain(start[header.line :], lines), header, file):
        if cells is None:
            yield Row(line, 0, {}, 'a quoted cell goes on after its closing quote (write a quote inside it as "")')
        elif not "".join(cells).strip(_BLANK):
            continue
        elif cells[0].strip(_BLANK) == heading[0] and [cell.strip(_BLANK) for cell in cells[:width]] == heading:
            continue  # files joined with `cat`
        elif len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
            problem = f"it has {len(cells)} cells, and the header {width}"
            yield Row(line, 0, {}, f"{problem} (a cell with {header.delimiter!r} or a line break needs quotes)")
        elif watches_quotes and _are_rows_themselves("\t".join(cells).split("\n"), width):
            yield Row(line, 0, {}, "quotes make one row of lines that may each be one (CSV leaves no such doubt)")
        else:
            if watches_commas and (number := next(filter(_DECIMAL_COMMA.fullmatch, cells), None)):
                notes.append(f"{file}, line {line}: {number} stays as written. If that is a decimal, use a point.")
                watches_commas = False
            columns = dict(zip(heading, cells, strict=False))
            columns.pop("", None)
            yield Row(line, 0, columns)


def _are_rows_themselves(lines: list[str], width: int) -> bool:
    """Most programs that write tabs quote nothing, and two quotes of the text then make one row of several."""
    return len(lines) > 1 and all(len(line.strip().split("\t")) == width for line in lines)


def _lines(blocks: Iterator[str], file: Path) -> Iterator[list[str]]:
    rest, line = "", 1
    for block in blocks:
        *whole, rest = (rest + block).split("\n")
        yield [each + "\n" for each in whole]
        line += len(whole)
        if len(rest) > MAX_ROW_SIZE:
            raise too_large(place_of(file, line))
    if rest:
        yield [rest]


def _find_header(lines: list[str], known: Collection[str]) -> _Header | None:
    """The first line with two known names, or else with one, or else with several cells."""
    candidates = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS if line.strip(_BLANK + "\n") else "":
            with suppress(csv.Error):
                cells = _split(line[:_CHARACTERS_SEARCHED], delimiter)
                candidates.append(_Header(number, delimiter, cells, f"{delimiter} " in line))

    counts = Counter(cell.strip().lower() for each in candidates if len(each.cells) > 1 for cell in each.cells)

    def score(header: _Header) -> tuple[int, ...]:
        names = [cell.strip().lower() for cell in header.cells if cell.strip()]
        found = list(set(names).intersection(known))
        # A label may be `question` or `problem`. It repeats, or stands beside a sentence.
        if len(found) == 1 and (
            counts[found[0]] > 1 or any(len(each.split()) > MOST_WORDS_OF_A_NAME for each in names)
        ):
            found = found if header.line == candidates[0].line else []
        return min(len(found), 2), min(len(names), 2), -header.line, len(names)

    return max((each for each in candidates if "".join(each.cells).strip()), key=score, default=None)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _names(header: _Header, file: Path) -> list[str]:
    names = [cell.strip(_BLANK) for cell in header.cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InputError(f"{file}, line {header.line}: two columns are called `{name}`. Rename one.")
    return names


def _cells(lines: Iterator[str], header: _Header, file: Path) -> Iterator[tuple[int, list[str] | None]]:
    """With the line on which they start. None stands for a row with a stray quote."""
    line, size, latest = header.line + 1, 0, ""

    def watched() -> Iterator[str]:
        nonlocal size, latest
        for latest in lines:
            size += len(latest)
            if size > MAX_ROW_SIZE:
                raise too_large(place_of(file, line))
            yield latest

    reader = csv.reader(watched(), delimiter=header.delimiter, strict=True, skipinitialspace=header.is_spaced)
    while True:
        line, size = header.line + reader.line_num + 1, 0
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error:
            if size > len(latest):
                raise InputError(f"{file}, line {line}: a quote that opens here is not closed. Close it.") from None
            # Most programs that write tabs quote nothing.
            yield line, latest.rstrip("\n").split("\t") if header.delimiter == "\t" else None
