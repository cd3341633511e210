"""The digest of a table that comes in pieces, wherever they were cut."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reprise.artifacts.files.digests import digest_of


class TableDigest:
    """For columns of text, token ids or masks, without nulls."""

    def __init__(self, *columns: str) -> None:
        self._hashes = {name: (hashlib.sha256(), hashlib.sha256()) for name in columns}

    def add(self, batch: pa.RecordBatch) -> "TableDigest":
        for name, (lengths, content) in self._hashes.items() if batch.num_rows else ():
            column = batch.column(name)
            if pa.types.is_list(column.type):
                lengths.update(pc.list_value_length(column).to_numpy())
                content.update(column.flatten().to_numpy(zero_copy_only=False))
            else:
                _, offset_buffer, data = column.buffers()
                offsets = np.frombuffer(offset_buffer, np.int32, len(column) + 1, 4 * column.offset)
                lengths.update(np.diff(offsets).tobytes())
                content.update(memoryview(data or b"")[offsets[0] : offsets[-1]])
        return self

    def of(self, *columns: str) -> str:
        """Of these columns, or else of all."""
        return digest_of([each.hexdigest() for name in columns or self._hashes for each in self._hashes[name]])
