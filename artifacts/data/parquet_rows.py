"""Rows of a Parquet file, a few at a time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from reprise.artifacts.data.parquet_sizes import BUFFER_BYTES, ParquetSizes
from reprise.artifacts.data.rows import (
    MAX_COLUMNS,
    MAX_NESTING,
    MAX_ROW_SIZE,
    Row,
    Unpacking,
    place_of,
    too_deep,
    too_large,
    too_wide,
)
from reprise.artifacts.errors import InputError

# More would outlive the young generations, and the garbage collector would take a sixth of the time.
_PYTHON_ROWS_AT_ONCE = 64


def parquet_rows(content: Path | IO[bytes], file: Path) -> Iterator[Row]:
    number = 1
    try:
        # Without these two, a whole row group is held, and many writers make just one.
        with pq.ParquetFile(content, buffer_size=BUFFER_BYTES, pre_buffer=False) as parquet:
            _require_plain(parquet.schema_arrow, file)
            sizes, decoded = ParquetSizes(content, parquet.metadata, file), Unpacking(file)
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
