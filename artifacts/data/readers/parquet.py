"""Rows of a Parquet file, a few at a time. Sizes are checked first, since a few bytes can stand for gigabytes."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from reprise.artifacts.data.readers.rows import (
    MAX_COLUMNS,
    MAX_NESTING,
    MAX_ROW_SIZE,
    Row,
    UnpackLimit,
    place_of,
    too_deep,
    too_large,
    too_wide,
)
from reprise.artifacts.errors import InputError

_BUFFER_BYTES = 1 << 20
_MOST_ROWS_AT_ONCE = 1024
_BYTES_OF_A_VALUE = 8
_MOST_BYTES_AT_ONCE = 8 * MAX_ROW_SIZE
# More rows would outlive the garbage collector's young generations, and collecting would take a sixth of the time.
_PYTHON_ROWS_AT_ONCE = 64


def parquet_rows(content: Path | IO[bytes], file: Path) -> Iterator[Row]:
    number = 1
    try:
        # Without these two, a whole row group is held, and many writers make just one.
        with pq.ParquetFile(content, buffer_size=_BUFFER_BYTES, pre_buffer=False) as parquet:
            _require_plain(parquet.schema_arrow, file)
            sizes, decoded = _RowSizes(content, parquet.metadata, file), UnpackLimit(file)
            groups = [each for each in range(parquet.num_row_groups) if parquet.metadata.row_group(each).num_rows]
            for group in groups:
                for batch in parquet.iter_batches(sizes.rows_at_once(group, number), [group], use_threads=False):
                    _require_small(batch, file, number)
                    decoded.add(batch.nbytes)
                    batch = _with_short_floats(batch)
                    for start in range(0, batch.num_rows, _PYTHON_ROWS_AT_ONCE):
                        for columns in batch.slice(start, _PYTHON_ROWS_AT_ONCE).to_pylist():
                            yield Row(0, number, columns)
                            number += 1
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"Cannot read {file} as Parquet: {error} Download or write it again.") from None


def _require_plain(schema: pa.Schema, file: Path) -> None:
    if len(schema) > MAX_COLUMNS:
        raise too_wide(str(file))
    for name, count in Counter(schema.names).items():
        if count > 1:
            raise InputError(f"{file}: two columns are called `{name}`. Rename one.")
    level = schema.types
    for _ in range(MAX_NESTING - 1):
        level = [kind.field(index).type for kind in level for index in range(kind.num_fields)]
    if any(kind.num_fields for kind in level):
        raise too_deep(str(file))


def _require_small(batch: pa.RecordBatch, file: Path, first: int) -> None:
    if batch.nbytes > MAX_ROW_SIZE:
        for index in range(batch.num_rows):
            if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                raise too_large(place_of(file, 0, first + index))


def _with_short_floats(batch: pa.RecordBatch) -> pa.RecordBatch:
    """In 32 bits, 0.1 would arrive as 0.10000000149."""
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():
            batch = batch.set_column(index, field.name, batch.column(index).cast(pa.string()).cast(pa.float64()))
    return batch


class _RowSizes:
    """Works out how large a file's rows are, from its footer and its dictionaries, before they are decoded."""

    def __init__(self, content: Path | IO[bytes], metadata: pq.FileMetaData, file: Path) -> None:
        """Refuses at once what the file's footer shows to be too large."""
        self._content, self._metadata, self._file = content, metadata, file
        self._unpacking = UnpackLimit(file)
        self._stored = [self._stored_bytes(metadata.row_group(group)) for group in range(metadata.num_row_groups)]
        self._unpacking.add(sum(self._stored))

    def rows_at_once(self, group: int, first_row: int) -> int:
        """How many rows of a row group fit in memory together. Raises InputError if the group is beyond a limit."""
        described = self._metadata.row_group(group)
        rows = _fitting(self._stored[group] // described.num_rows)
        chunks = dict(enumerate(map(described.column, range(described.num_columns))))
        # No value is longer than its chunk, but these two encodings can repeat it at no cost.
        texts = {
            index: chunk
            for index, chunk in chunks.items()
            if chunk.physical_type == "BYTE_ARRAY" and chunk.total_uncompressed_size * chunk.num_values > MAX_ROW_SIZE
        }
        if prefixed := [chunk for chunk in texts.values() if "DELTA_BYTE_ARRAY" in chunk.encodings]:
            rows = min(rows, max(1, _MOST_BYTES_AT_ONCE // sum(chunk.total_uncompressed_size for chunk in prefixed)))
        sizes = np.zeros(described.num_rows, np.int64)
        for index, chunk in texts.items():
            if chunk.has_dictionary_page and chunk not in prefixed:
                self._add_coded_sizes(sizes, group, index, rows, first_row)
        self._unpacking.add(int(sizes.sum()))
        return min(rows, max(1, _MOST_BYTES_AT_ONCE // (int(sizes.max()) + 1)))

    def _stored_bytes(self, group: pq.RowGroupMetaData) -> int:
        chunks = map(group.column, range(group.num_columns))
        return sum(
            max(chunk.total_uncompressed_size, chunk.num_values * max(_BYTES_OF_A_VALUE, column.length or 0))
            for chunk, column in zip(chunks, self._metadata.schema, strict=True)
        )

    def _add_coded_sizes(self, sizes: NDArray[np.int64], group: int, column: int, rows: int, first_row: int) -> None:
        """A dictionary that grows shows that the writer has gone on without it, and the footer counts the rest."""
        options = {"read_dictionary": [column], "buffer_size": _BUFFER_BYTES, "pre_buffer": False}
        with pq.ParquetFile(self._content, metadata=self._metadata, **options) as coded:
            start = known = 0
            for batch in coded.reader.iter_batches(rows, [group], [column], use_threads=False):
                own, entries = _sizes_of(batch.column(0))
                sizes[start : start + len(own)] += own
                if (large := np.flatnonzero(own > MAX_ROW_SIZE)).size:
                    raise too_large(place_of(self._file, 0, first_row + start + int(large[0])))
                if entries > known > 0:
                    return
                start, known = start + len(own), max(known, entries)


def _fitting(row_bytes: int) -> int:
    return max(1, min(_MOST_ROWS_AT_ONCE, MAX_ROW_SIZE // (row_bytes + 1)))


def _sizes_of(values: pa.Array) -> tuple[NDArray[np.int64], int]:
    """Of a column with one leaf: the bytes of each item, and the size of the leaf's dictionary."""
    if isinstance(values, pa.ExtensionArray):
        return _sizes_of(values.storage)
    if isinstance(values, pa.StructArray):
        return _sizes_of(values.field(0))
    if isinstance(values, pa.DictionaryArray):
        lengths = pc.binary_length(values.dictionary).take(values.indices)
        return lengths.fill_null(0).to_numpy().astype(np.int64), len(values.dictionary)
    if not values.type.num_fields:
        return np.zeros(len(values), np.int64), 0
    inner, entries = _sizes_of(values.flatten())
    ends = np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy())
    return np.diff(np.concatenate([[0], np.cumsum(inner)])[ends], prepend=0), entries
