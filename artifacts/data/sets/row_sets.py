"""A training, validation or evaluation set under check: which of its rows stay, and what was found."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reprise.artifacts.data.sets.datasets import Dataset
from reprise.artifacts.data.sets.dedup import Mask
from reprise.artifacts.data.tokens.prompts import RESPONSE, SCHEMA, stored_images
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.outputs import TokenLengths
from reprise.artifacts.recipe.sections.data import Action

Kind = Literal[
    "broken",
    "too_long",
    "duplicate",
    "near_duplicate",
    "conflict",
    "overlap",
    "refused_answer",
    "missing_label",
    "unused_column",
    "note",
    "empty",
]
_PLACES_SHOWN = 5


def counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"


@dataclass(frozen=True)
class DataIssue:
    """Something that the data check found, and what is done about it."""

    set: str
    kind: Kind
    rows: int
    action: Action
    message: str
    places: tuple[str, ...] = ()
    """The file and line of the first rows that have it."""

    def __str__(self) -> str:
        return f"{self.set}: {self.message}" + (f" The first is {self.places[0].rstrip('.')}." if self.places else "")


class RowSet:
    """The rows of one or more sources, with a mask of those that stay."""

    def __init__(self, name: str, datasets: Sequence[Dataset]) -> None:
        self.name = name
        self.datasets = datasets
        self.rows = sum(each.rows for each in datasets)
        self._ends = np.cumsum([each.rows - each.broken for each in datasets])
        self.kept: Mask = np.ones(self._ends[-1], bool)
        """For each row that is not broken."""
        self.lengths: NDArray[np.int32] | None = None
        self.response_lengths: NDArray[np.int32] | None = None
        self.held_out = 0
        """Rows that are left out because the `share` of another set takes them."""
        self.problems: list[DataIssue] = []

    @property
    def is_supervised(self) -> bool:
        return self.datasets[0].supervised

    @property
    def labels(self) -> dict[str, int]:
        """How many of the rows that stay have each label. In a mix, only sources whose answers are labels count."""
        counts: Counter[str] = Counter()
        for dataset, kept in self.by_source(self.kept):
            if dataset.labels:
                counts.update(dataset.summary["answer"].filter(kept).to_pylist())
        return dict(sorted(counts.items()))

    @property
    def digest(self) -> str:
        """Covers only prompts, answers and responses, so it is the same in every file format and under any name."""

        def columns(dataset: Dataset) -> list[str]:
            optional = ["image_digests"] * dataset.has_images + ["reply"] * dataset.supervised
            return ["messages", "tools", "answer", *optional]

        return digest_of([each.digest.of(*columns(each)) for each in self.datasets])

    @property
    def token_lengths(self) -> TokenLengths | None:
        if self.lengths is None:
            return None
        low, median, p95, high = np.percentile(self.lengths, [0, 50, 95, 100], method="inverted_cdf").tolist()
        return TokenLengths(min=low, median=median, p95=p95, max=high)

    @property
    def longest(self) -> int:
        """The tokens of the longest prompt that stays. The rows must have been tokenised."""
        assert self.lengths is not None
        return int(self.lengths[self.kept].max())

    @property
    def longest_example(self) -> int:
        """Of a supervised set, the most tokens of a prompt with its response."""
        if self.lengths is None or self.response_lengths is None:
            return 0
        return int((self.lengths + self.response_lengths)[self.kept].max(initial=0))

    @property
    def answers(self) -> pa.ChunkedArray:
        return pa.chunked_array([part for each in self.datasets for part in each.summary["answer"].chunks], pa.string())

    def keys(self, column: str) -> NDArray[np.int64]:
        return np.concatenate([each.summary.column(column).to_numpy() for each in self.datasets])

    def by_source(self, values: Mask) -> Iterator[tuple[Dataset, Mask]]:
        return zip(self.datasets, np.split(values, self._ends[:-1]), strict=True)

    def place(self, index: int) -> str:
        source = int(np.searchsorted(self._ends, index, side="right"))
        return self.datasets[source].place(index - (int(self._ends[source - 1]) if source else 0))

    def note(self, kind: Kind, rows: Mask, subject: tuple[str, str], rest: str, action: Action = "keep") -> None:
        """Reports a problem of these rows, and leaves them out unless the action is `keep`.

        The message is their number, the singular or plural of `subject`, and `rest`.
        """
        if count := int(rows.sum()):
            places = tuple(self.place(int(index)) for index in np.flatnonzero(rows)[:_PLACES_SHOWN])
            self.problems.append(
                DataIssue(self.name, kind, count, action, f"{counted(count, *subject)} {rest}", places)
            )
            if action != "keep":
                self.kept &= ~rows

    def remark(self, message: str) -> None:
        """Reports something that concerns no particular row."""
        self.problems.append(DataIssue(self.name, "note", 0, "keep", message))

    def prompts(self, tokenising: DatasetTokenizer, folder: Path) -> Iterator[tuple[int, pa.RecordBatch]]:
        """The rows that stay, each batch with the index of its source. Images go to their file's `folder`."""
        first_row = 0
        for source, (dataset, kept) in enumerate(self.by_source(self.kept)):
            for batch, tokens in tokenising.of(dataset):
                columns = {
                    "row": pc.add(batch.column("row"), first_row),
                    **{name: tokens.column(name).combine_chunks() for name in ("text", "token_ids")},
                    "answer": batch.column("answer"),
                    "source": sources_in(batch, dataset),
                    "columns": batch.column("columns"),
                }
                own, kept = np.split(kept, [batch.num_rows])
                images = stored_images(tokens.column("images").filter(own).combine_chunks(), folder)
                prompts = pa.record_batch(columns).filter(own).append_column("images", images)
                for name in ("started", "messages"):
                    prompts = prompts.append_column(name, tokens[name].filter(own).combine_chunks())
                prompts = prompts.cast(SCHEMA)
                for field in RESPONSE if dataset.supervised else ():
                    prompts = prompts.append_column(
                        field, tokens[field.name].filter(own).combine_chunks().cast(field.type)
                    )
                yield source, prompts
            first_row += dataset.rows_read


def sources_in(examples: pa.Table | pa.RecordBatch, dataset: Dataset) -> pa.Array:
    own = examples.column("source")
    return pc.if_else(pc.equal(own, ""), dataset.source.title, own)
