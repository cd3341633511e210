"""The records of a data file, each with the place where it stands."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reprise.artifacts.data.word_problems import BUILT_IN_PREFIX, word_problems
from reprise.artifacts.errors import InputError
from reprise.artifacts.files import read_text

# Numbers stay as they were written: 1.50 is not 1.5 to a reward that compares text.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


class Record(NamedTuple):
    place: str
    columns: dict[str, Any]


def read_records(path: str) -> Iterator[Record]:
    for place, value in _values(path):
        if not isinstance(value, dict):
            raise InputError(
                f'{path}, {place}: a row must be an object, such as {{"question": "...", "answer": "..."}}.'
            )
        yield Record(f"{path}, {place}", value)


def _values(path: str) -> Iterator[tuple[str, Any]]:
    if path.startswith(BUILT_IN_PREFIX):
        return _numbered(word_problems(path))
    file = Path(path)
    if not file.is_file():
        problem = "is a folder" if file.is_dir() else "does not exist"
        raise InputError(f"The data file {file} {problem}. Give the path of a JSON Lines, JSON or Parquet file.")
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        return _numbered(_parquet_rows(file))
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_values(file)
    raise InputError(f"Cannot read {file}: the name must end in .jsonl, .json or .parquet. Save it as one of those.")


def _numbered(rows: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _parquet_rows(file: Path) -> list[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(file).read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {file} as Parquet: {error} Download or write it again.") from None


def _json_values(file: Path) -> Iterator[tuple[str, Any]]:
    """One array of rows, or rows one after another: either is found under both extensions."""
    text = read_text(file)
    position, line = 0, 1
    while True:
        start = position
        # Files joined with `cat` keep their byte-order marks.
        while start < len(text) and (text[start].isspace() or text[start] == "\ufeff"):
            start += 1
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            value, position = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that lacks its end is only noticed on the line after it.
            blamed = error.lineno if text[start] == "[" else line
            raise InputError(f"{file}, line {blamed}: not valid JSON ({error.msg}). Mend or remove it.") from None
        except RecursionError:
            raise InputError(f"{file}, line {line}: nested too deeply. Mend or remove it.") from None
        if isinstance(value, list):
            yield from _numbered(value)
        else:
            yield f"line {line}", value
        line += text.count("\n", start, position)
