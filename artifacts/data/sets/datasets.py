"""A source's examples in one Arrow schema. They wait in a temporary file, so memory holds only keys and answers."""

import hashlib
import os
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import PydanticSerializationError, SchemaSerializer, core_schema, from_json

from reprise.artifacts.data.parsing.columns import KNOWN_NAMES, BrokenRow
from reprise.artifacts.data.parsing.examples import NeedsGold, RowParser
from reprise.artifacts.data.parsing.messages import PromptTemplate, system_in
from reprise.artifacts.data.readers.records import rows_by_file
from reprise.artifacts.data.readers.rows import Row, place_of
from reprise.artifacts.data.sets.dedup import (
    End,
    Instructions,
    Mask,
    Numbers,
    Positions,
    answer_key,
    distances,
    position_of,
    ranks_of,
    share_of,
    system_key,
    wording_of,
)
from reprise.artifacts.data.sets.labels import label_counts
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.table_digest import TableDigest
from reprise.artifacts.recipe.sections.data import HeldOutSource, Source
from reprise.artifacts.recipe.sections.evaluation import ValidationSet

_TEXTS = ("messages", "tools", "columns", "answer", "source", "image_digests", "reply")
_NUMBERS = ("row", "line", "number", "prompt_key", "wording_key", "problem_key", "answer_key", "system_key")
SCHEMA = pa.schema(
    dict.fromkeys(_TEXTS, pa.string()) | dict.fromkeys(_NUMBERS, pa.int64()) | {"images": pa.list_(pa.binary())}
)
"""`messages`, `tools`, `columns` and a supervised set's `reply` are JSON.

`row` counts from 0 through all files, broken rows too.
"""
OVERLAP_KEYS = ("wording_key", "problem_key")
_SUMMARY = ["answer", "source", *_NUMBERS]

BROKEN_ROWS_SHOWN = 20
_ROWS_THAT_NAME_COLUMNS = 100
_MOST_EARLIER_TURNS = 32
_BATCH_ROWS = 4096
_BATCH_BYTES = 16 << 20
# Several times as fast as the `json` module, and it knows Parquet's dates, decimals and bytes.
_to_json = SchemaSerializer(core_schema.any_schema(), {"ser_json_bytes": "base64", "ser_json_inf_nan": "null"}).to_json


class Dataset:
    """The examples of one source, after `share` and `limit`. `read_dataset` makes one."""

    def __init__(
        self, source: Source, supervised: bool, needs_gold: NeedsGold, episodic: bool, whole_rows: bool
    ) -> None:
        self.source = source
        self._needs_gold = needs_gold
        self._episodic = episodic
        self._whole_rows = whole_rows
        self._shares_prompts = False
        """Whether its rows are episodes with the same few prompts, which their other columns tell apart."""
        self.supervised = supervised
        self.rows_read = 0
        """All rows of the files, with broken ones and those that `share` and `limit` leave out."""
        self.reserved: pa.Table | None = None
        """The summary of all rows that `share` takes, whatever the `limit`."""
        self.earlier_turns = array("q")
        """Triples of a row's number, a key of what an earlier reply in it answers, and its system message's key."""
        self.broken = 0
        self.has_thinking = self.has_tool_calls = False
        self.first_broken: list[str] = []
        self.notes: list[str] = []
        self.unused: dict[str, None] = {}
        """Columns of text that are not part of the prompt."""
        self.joined: dict[str, None] = {}
        """Columns that were added to the prompt, though no template names them."""
        self._files: list[tuple[int, str]] = []
        self._ranks: Numbers | None = None
        self._clear()

    @property
    def rows(self) -> int:
        """The number of rows that are taken, plus the broken ones."""
        return sum(map(len, self._summaries)) + self.broken

    @cached_property
    def labels(self) -> dict[str, int]:
        """The count of each label, over all prompts that were read: a small sample cannot show that they are labels."""
        summary = self.summary
        keys = summary["prompt_key"].to_numpy() ^ summary["answer_key"].to_numpy()
        answers = summary["answer"].take(np.sort(np.unique(keys, return_index=True)[1]))
        parts = (answers.slice(start, _BATCH_ROWS).to_pylist() for start in range(0, len(answers), _BATCH_ROWS))
        return label_counts(chain.from_iterable(parts))

    @cached_property
    def keys_needing_system(self) -> Numbers:
        """The keys of the questions whose real problem is in the system message, among all rows that were read.

        Such a question comes under several system messages, and has no one answer.
        """
        summary = self.summary
        if not summary["system_key"].to_numpy().any():
            return np.empty(0, np.int64)
        counts = [("system_key", "count_distinct"), ("answer_key", "count_distinct"), ("answer", "min")]
        groups = summary.group_by(list(OVERLAP_KEYS), use_threads=False).aggregate(counts)
        systems, answers = (groups[f"{name}_count_distinct"].to_numpy() for name in ("system_key", "answer_key"))
        needing = (systems > 1) & ((answers > 1) | pc.equal(groups["answer_min"], "").to_numpy())
        return np.concatenate([groups[name].to_numpy()[needing] for name in OVERLAP_KEYS])

    @property
    def needs_system(self) -> Mask:
        return np.isin(self.summary["wording_key"].to_numpy(), self.keys_needing_system)

    @property
    def ranks(self) -> Numbers:
        """For each example, the highest `limit` that would leave it out."""
        if self._ranks is None:
            prompts = self.summary["prompt_key"].to_numpy()
            self._ranks = ranks_of(distances(self._positions(), self._end), self._label_numbers(), prompts)
        return self._ranks

    @property
    def summary(self) -> pa.Table:
        """The short columns of all examples."""
        return pa.Table.from_batches(self._summaries, pa.schema(map(SCHEMA.field, _SUMMARY)))

    def numbers_of(self, other: "Dataset", rows: Numbers) -> Iterator[Numbers]:
        """Translates the other set's row numbers to this one's, for the files that both read."""
        own = {os.path.realpath(file): first for first, file in self._files}
        ends = [first for first, _ in other._files[1:]] + [other.rows_read]
        for (first, file), end in zip(other._files, ends, strict=True):
            if (start := own.get(os.path.realpath(file))) is not None:
                yield rows[slice(*np.searchsorted(rows, [first, end]))] - first + start

    def batches(self) -> Iterator[pa.RecordBatch]:
        reader = pa.ipc.open_file(self._spool)
        return (reader.get_batch(index) for index in range(reader.num_record_batches))

    def place(self, index: int) -> str:
        (example,) = self.summary.slice(index, 1).to_pylist()
        _, file = self._files[bisect_right(self._files, example["row"], key=lambda each: each[0]) - 1]
        return place_of(file, example["line"], example["number"])

    @property
    def _end(self) -> End:
        if isinstance(self.source, HeldOutSource):
            return "high" if isinstance(self.source, ValidationSet) else "low"
        return "middle"

    def _positions(self) -> Positions:
        def position(messages: str, seen: str, answer: str, columns: str) -> float:
            beside = seen + columns if self._shares_prompts and not answer else seen
            return position_of(from_json(messages), beside, next(with_system))

        with_system = iter(self.needs_system.tolist())
        names = ("messages", "image_digests", "answer", "columns")
        batches = (map(position, *(batch[name].to_pylist() for name in names)) for batch in self.batches())
        return np.fromiter(chain.from_iterable(batches), float)

    def _label_numbers(self) -> Numbers:
        """Each example's label as a number. If the answers are not labels, all get the same."""
        labels = pa.array(self.labels, pa.string())
        return pc.index_in(self.summary["answer"], labels).fill_null(0).to_numpy().astype(np.int64)

    def _choose(self, evaluated_share: float) -> None:
        share, limit = getattr(self.source, "share", None), self.source.limit
        readable = self.rows - self.broken
        if not readable or not (share or (limit and limit < readable)):
            return
        positions, labels, taken = self._positions(), self._label_numbers(), np.ones(readable, bool)
        distance = distances(positions, self._end)
        if evaluated_share:
            taken = ~share_of(distances(positions, "low"), labels, evaluated_share, taken)
        if share:
            taken = share_of(distance, labels, share, taken)
            self.reserved = self.summary.select(["row", "system_key", *OVERLAP_KEYS]).filter(taken)
        if not taken.any():
            raise InputError(f"`share` takes none of the {readable} rows of {self.source.path}. Raise it, or add rows.")
        ranks = ranks_of(distance[taken], labels[taken], self.summary["prompt_key"].to_numpy()[taken])
        within = ranks < (limit or readable)
        taken[np.flatnonzero(taken)[~within]] = False
        self._ranks = ranks[within]
        masks = np.split(taken, np.cumsum([len(batch) for batch in self._summaries])[:-1])
        with self._spool:
            chosen = (batch.filter(own) for batch, own in zip(self.batches(), masks, strict=True) if own.any())
            self._clear()
            self._fill(chosen)

    def _clear(self) -> None:
        self.digest = TableDigest(*_TEXTS)
        self.has_images = False
        self._summaries: list[pa.RecordBatch] = []
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this does)
        weakref.finalize(self, self._spool.close)

    def _fill(self, batches: Iterator[pa.RecordBatch]) -> None:
        def store(batch: pa.RecordBatch) -> None:
            writer.write_batch(batch)
            self.digest.add(batch)
            self._summaries.append(batch.select(_SUMMARY))
            self.has_images |= bool(len(batch["images"].flatten()))

        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        # Packing and hashing need no interpreter lock, so they go on while the next batch is read.
        with pa.ipc.new_file(self._spool, SCHEMA, options=options) as writer, ThreadPoolExecutor(1) as beside:
            stored: Future[None] = beside.submit(lambda: None)
            for batch in batches:
                stored.result()
                stored = beside.submit(store, batch)
            stored.result()

    def _examples(self, first: int | None) -> Iterator[tuple[Any, ...]]:
        source = self.source
        templates = PromptTemplate(f"{source.prompt_template or ''} {source.response_template or ''}")
        named = [source.prompt_column, source.answer_column, source.response_column, *templates.columns]
        known = KNOWN_NAMES | {part.lower() for name in named if name for part in (name, name.partition(".")[0])}
        for file, rows in rows_by_file(source, known, self.notes):
            self._files.append((self.rows_read, file))
            yield from self._examples_of(file, islice(rows, first and first - self.rows_read))
            if self.rows_read == first:
                return
            if self.rows_read == self._files[-1][0]:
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
        place = place_of(file, start[0].line, start[0].number)
        parser = RowParser(self.source, sample, place, file, supervised=self.supervised, needs_gold=self._needs_gold)
        wordings = []
        for columns in sample:
            with suppress(BrokenRow, UnicodeEncodeError):
                wordings.append(wording_of(parser.example(columns).messages))
        instructions = Instructions(wordings, parser.template)
        self._shares_prompts |= self._episodic and 0 < 2 * len(set(wordings)) <= len(wordings)

        for row in chain(start, rows):
            try:
                if row.problem:
                    raise BrokenRow(row.problem)
                messages, tools, answer, source, others, images, reply = parser.example(row.columns)
                prompt, described = _to_json(messages), _to_json(tools) if tools else b""
                # Many problems have the same few words, and differ in their figure.
                seen = b"".join(hashlib.sha256(each).hexdigest().encode() for each in images) if images else b""
                wording, system = wording_of(messages), system_key(system_in(messages))
                state = _to_json(others) if self._episodic and others and not answer else b""
                others = row.columns if self._whole_rows else others
                example = (
                    prompt,
                    described,
                    _to_json(others) if others else b"{}",
                    answer.encode(),
                    source.encode(),
                    seen,
                    _to_json(reply) if reply else b"",
                    self.rows_read,
                    row.line,
                    row.number,
                    hash(prompt + described + seen + state),
                    hash(wording + seen + state),
                    hash(instructions.removed_from(wording) + seen + state * self._shares_prompts),
                    answer_key(answer),
                    system,
                    images,
                )
            except BrokenRow as problem:
                self._note_broken(file, row, str(problem))
            except (UnicodeEncodeError, PydanticSerializationError) as error:
                is_half = "surrogates" in str(error)
                reason = "it holds half of a character" if is_half else f"it cannot be stored as JSON ({error})"
                self._note_broken(file, row, reason)
            else:
                for index in reply.trained[:-1][:_MOST_EARLIER_TURNS] if reply else ():
                    asked = wording_of(messages[:index])
                    for key in {asked, instructions.removed_from(asked)}:
                        self.earlier_turns.extend((self.rows_read, hash(key + seen), system))
                self.rows_read += 1
                self.has_thinking |= bool(reply and "reasoning_content" in reply.message)
                self.has_tool_calls |= len(messages) > 2 and any("tool_calls" in each for each in messages)
                yield example
        self.joined |= parser.prompt_builder.joined
        self.unused |= dict.fromkeys(parser.unused_text())

    def _note_broken(self, file: str, row: Row, problem: str) -> None:
        self.rows_read += 1
        self.broken += 1
        if self.broken <= BROKEN_ROWS_SHOWN:
            self.first_broken.append(f"{place_of(file, row.line, row.number)}: {problem}. Fix or remove the row.")


def read_dataset(
    source: Source,
    first: int | None = None,
    *,
    supervised: bool = False,
    evaluated_share: float = 0,
    needs_gold: NeedsGold = lambda _: True,
    episodic: bool = False,
    whole_rows: bool = False,
) -> Dataset:
    """Reads a source. Broken rows are counted and left out, and the caller decides whether that is an error.

    `first` reads only so many rows from the start, whatever `share` and `limit` say. `supervised` reads responses too.
    `evaluated_share` is the share of the same rows that evaluation takes, and that a validation set must leave.
    `episodic` rows without an answer may have their problem in other columns, such as a game's hidden word.
    `whole_rows` keeps the prompt's and the answer's columns among the others, for an agent that reads them.
    """
    dataset = Dataset(source, supervised, needs_gold, episodic, whole_rows)
    try:
        dataset._fill(_in_batches(dataset._examples(first)))
        if first is None:
            dataset._choose(evaluated_share)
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
            size += len(example[0]) + len(example[1]) + len(example[2]) + len(example[3]) + len(example[6])
            size += sum(map(len, example[-1]))
            if size > _BATCH_BYTES:
                break
        if not held:
            return
        columns = zip(zip(*held, strict=True), SCHEMA.types, strict=True)
        yield pa.record_batch([pa.array(values, kind) for values, kind in columns], schema=SCHEMA)
