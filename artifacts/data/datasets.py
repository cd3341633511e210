"""A source's examples in one Arrow schema. They wait in a temporary file, so memory holds only keys and answers."""

import hashlib
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from pydantic_core import PydanticSerializationError, SchemaSerializer, core_schema

from reprise.artifacts.data.columns import KNOWN_NAMES, BrokenRow
from reprise.artifacts.data.examples import Layout
from reprise.artifacts.data.likeness import Instructions, answer_key, wording_of
from reprise.artifacts.data.messages import PromptTemplate
from reprise.artifacts.data.records import rows_by_file
from reprise.artifacts.data.rows import Row, place_of
from reprise.artifacts.data.table_digest import TableDigest
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.data import Source

_TEXTS = ("messages", "tools", "columns", "answer", "source", "image_digests")
_NUMBERS = ("row", "line", "number", "prompt_key", "wording_key", "problem_key", "answer_key")
SCHEMA = pa.schema(
    dict.fromkeys(_TEXTS, pa.string()) | dict.fromkeys(_NUMBERS, pa.int64()) | {"images": pa.list_(pa.binary())}
)
"""`messages`, `tools` and `columns` are JSON. `row` counts from 0 through all files, broken rows too."""
_SUMMARY = ["answer", "source", *_NUMBERS]

BROKEN_ROWS_SHOWN = 20
_ROWS_THAT_NAME_COLUMNS = 100
_BATCH_ROWS = 4096
_BATCH_BYTES = 16 << 20
# Several times as fast as the `json` module, and it knows Parquet's dates, decimals and bytes.
_to_json = SchemaSerializer(core_schema.any_schema(), {"ser_json_bytes": "base64", "ser_json_inf_nan": "null"}).to_json


class Dataset:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.rows = 0
        """Broken ones too."""
        self.broken = 0
        self.has_images = False
        self.first_broken: list[str] = []
        self.notes: list[str] = []
        self.unused: dict[str, None] = {}
        """Columns of text that are no part of the prompt."""
        self.digest = TableDigest(*_TEXTS)
        self._summaries: list[pa.RecordBatch] = []
        self._files: list[tuple[int, str]] = []
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this does)
        weakref.finalize(self, self._spool.close)

    @property
    def summary(self) -> pa.Table:
        """The short columns of all examples."""
        return pa.Table.from_batches(self._summaries, pa.schema(map(SCHEMA.field, _SUMMARY)))

    def batches(self) -> Iterator[pa.RecordBatch]:
        reader = pa.ipc.open_file(self._spool)
        return (reader.get_batch(index) for index in range(reader.num_record_batches))

    def place(self, index: int) -> str:
        (example,) = self.summary.slice(index, 1).to_pylist()
        _, file = self._files[bisect_right(self._files, example["row"], key=lambda each: each[0]) - 1]
        return place_of(file, example["line"], example["number"])

    def _fill(self) -> None:
        def store(batch: pa.RecordBatch) -> None:
            writer.write_batch(batch)
            self.digest.add(batch)
            self._summaries.append(batch.select(_SUMMARY))

        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        # Packing and hashing need no interpreter lock, so they go on while the next batch is read.
        with pa.ipc.new_file(self._spool, SCHEMA, options=options) as writer, ThreadPoolExecutor(1) as beside:
            stored: Future[None] = beside.submit(lambda: None)
            for batch in _in_batches(self._examples()):
                stored.result()
                stored = beside.submit(store, batch)
            stored.result()

    def _examples(self) -> Iterator[tuple[Any, ...]]:
        source = self.source
        named = [source.prompt_column, source.answer_column, *PromptTemplate(source.prompt_template or "").columns]
        known = KNOWN_NAMES | {part.lower() for name in named if name for part in (name, name.partition(".")[0])}
        for file, rows in rows_by_file(source, known, self.notes):
            self._files.append((self.rows, file))
            yield from self._examples_of(file, islice(rows, source.limit and source.limit - self.rows))
            if self.rows == source.limit:
                return
            if self.rows == self._files[-1][0]:
                self.notes.append(f"{file} has no rows.")

    def _examples_of(self, file: str, rows: Iterator[Row]) -> Iterator[tuple[Any, ...]]:
        start: list[Row] = []
        for row in rows:
            if start or not row.problem:
                start.append(row)
            else:
                self._note_broken(file, row, row.problem)
            if len(start) == _ROWS_THAT_NAME_COLUMNS:
                break
        if not start:
            return
        sample = [row.columns for row in start if not row.problem]
        layout = Layout(self.source, sample, place_of(file, start[0].line, start[0].number), file)
        self.unused |= dict.fromkeys(layout.unused_text())
        wordings = []
        for columns in sample:
            with suppress(BrokenRow, UnicodeEncodeError):
                wordings.append(wording_of(layout.example(columns).messages))
        instructions = Instructions(wordings)

        for row in chain(start, rows):
            try:
                if row.problem:
                    raise BrokenRow(row.problem)
                messages, tools, answer, source, others, images = layout.example(row.columns)
                prompt, described = _to_json(messages), _to_json(tools) if tools else b""
                # Many problems have the same few words, and differ in their figure.
                seen = b"".join(hashlib.sha256(each).hexdigest().encode() for each in images) if images else b""
                wording = wording_of(messages)
                example = (
                    prompt,
                    described,
                    _to_json(others) if others else b"{}",
                    answer.encode(),
                    source.encode(),
                    seen,
                    self.rows,
                    row.line,
                    row.number,
                    hash(prompt + described + seen),
                    hash(wording + seen),
                    hash(instructions.removed_from(wording) + seen),
                    answer_key(answer),
                    images,
                )
            except BrokenRow as problem:
                self._note_broken(file, row, str(problem))
            except (UnicodeEncodeError, PydanticSerializationError) as error:
                is_half = "surrogates" in str(error)
                self._note_broken(file, row, "it holds half of a character" if is_half else f"it is no JSON ({error})")
            else:
                self.rows += 1
                self.has_images |= bool(images)
                yield example

    def _note_broken(self, file: str, row: Row, problem: str) -> None:
        self.rows += 1
        self.broken += 1
        if self.broken <= BROKEN_ROWS_SHOWN:
            self.first_broken.append(f"{place_of(file, row.line, row.number)}: {problem}. Mend or remove the row.")


def read_dataset(source: Source) -> Dataset:
    """Broken rows are counted and left out. The caller decides what they mean."""
    dataset = Dataset(source)
    try:
        dataset._fill()
    except OSError as error:
        raise InputError(f"Cannot write to {tempfile.gettempdir()}: {error}. Make room, or set TMPDIR.") from None
    if not dataset.rows:
        raise InputError(f"The data set {source.path} is empty. It needs rows with a prompt and an answer.")
    return dataset


def _in_batches(examples: Iterator[tuple[Any, ...]]) -> Iterator[pa.RecordBatch]:
    while True:
        held, size = [], 0
        for example in islice(examples, _BATCH_ROWS):
            held.append(example)
            size += len(example[0]) + len(example[1]) + len(example[2]) + len(example[3]) + sum(map(len, example[-1]))
            if size > _BATCH_BYTES:
                break
        if not held:
            return
        columns = zip(zip(*held, strict=True), SCHEMA.types, strict=True)
        yield pa.record_batch([pa.array(values, kind) for values, kind in columns], schema=SCHEMA)
