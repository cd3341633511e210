"""Opening a source's files: unpacking and decoding each, and handing it to the reader of its format."""

import codecs
import io
import tempfile
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from reprise.artifacts.data.readers.built_in import built_in_rows
from reprise.artifacts.data.readers.delimited import delimited_rows
from reprise.artifacts.data.readers.json_rows import json_rows
from reprise.artifacts.data.readers.locating import locate_files
from reprise.artifacts.data.readers.parquet import parquet_rows
from reprise.artifacts.data.readers.rows import Row, UnpackLimit, place_of
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import BUILT_IN_PREFIX, Source, format_of

_BLOCK_BYTES = 1 << 20
# Unpacking is far quicker than parsing, so a small file that is beyond the limit is refused before its first row.
_BYTES_UNPACKED_AHEAD = 4 << 20
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_OTHER_FILE_TYPES = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}


class Record(NamedTuple):
    place: str
    columns: dict[str, Any]


def read_records(path: str, known: Collection[str]) -> Iterator[Record]:
    """Every row with its place, until one is broken. `known` are the column names that mark a table's header."""
    for file, rows in rows_by_file(Source(path=path), known, notes=[]):
        for row in rows:
            place = place_of(file, row.line, row.number)
            if row.problem:
                raise InputError(f"{place}: {row.problem}. Fix or remove the row.")
            yield Record(place, row.columns)


def rows_by_file(source: Source, known: Collection[str], notes: list[str]) -> Iterator[tuple[str, Iterator[Row]]]:
    """`known` are the column names that mark a header. `notes` is given what the user should be told."""
    if source.path.startswith(BUILT_IN_PREFIX):
        yield source.path, (Row(0, number, each) for number, each in enumerate(built_in_rows(source.path), 1))
        return
    found = locate_files(source)
    notes += found.notes
    for file in found.files:
        yield str(file), _rows(file, source.encoding, known, notes)


def _rows(file: Path, encoding: str | None, known: Collection[str], notes: list[str]) -> Iterator[Row]:
    kind = format_of(file.name)
    try:
        codec = _codec(file)
        if codec and file.stat().st_size < _BYTES_UNPACKED_AHEAD:
            deque(_blocks(file, codec), maxlen=0)
        if kind in ("csv", "tsv"):
            yield from delimited_rows(_text(_blocks(file, codec), file, encoding), file, known, notes)
        elif kind != "parquet":
            yield from json_rows(_text(_blocks(file, codec), file, encoding), file)
        elif codec is None:
            yield from parquet_rows(file, file)
        else:
            with tempfile.TemporaryFile() as unpacked:  # Parquet is read from its end
                unpacked.writelines(_blocks(file, codec))
                yield from parquet_rows(unpacked, file)
    except OSError as error:
        raise InputError(
            f"Cannot read {file}: {error.strerror or error}. Check that it is whole and readable."
        ) from None


def _blocks(file: Path, codec: str | None) -> Iterator[bytes]:
    unpacking = UnpackLimit(file)
    with pa.input_stream(file, compression=codec) as stream:
        while block := stream.read(_BLOCK_BYTES):
            unpacking.add(len(block))
            yield block


def _text(blocks: Iterator[bytes], file: Path, encoding: str | None) -> Iterator[str]:
    """With "\\n" line ends, and without a byte-order mark."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding or "utf-8")(), translate=True)
    line = 1
    for number, block in enumerate(chain(blocks, [b""])):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
            raise _undecodable(file, line, encoding) from None
        if not number and "\0" in text[:2]:  # the Latin letters of UTF-16 are valid UTF-8
            raise _undecodable(file, line, encoding)
        yield text if number else text.removeprefix("\ufeff")
        line += text.count("\n")


def _undecodable(file: Path, line: int, encoding: str | None) -> InputError:
    return InputError(
        f"{file}, line {line}: this is not {encoding or 'UTF-8'} text. Save the file as UTF-8, or give its `encoding` "
        "beside the source's `path`, such as gb18030 (Chinese), cp1251 (Cyrillic), cp1252 (Western) or utf-16."
    )


def _codec(file: Path) -> str | None:
    """The compression, told from the content: a browser may unpack a download and keep its name."""
    with file.open("rb") as opened:
        start = opened.read(32)
    for mark, what in _OTHER_FILE_TYPES.items():
        if start.startswith(mark):
            raise InputError(f"{file} is {what}.")
    return next((codec for mark, codec in _CODECS.items() if start.startswith(mark)), None)
