"""Prompts as the engines get them: rendered and tokenised once, in the check stage."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, overload

import pyarrow as pa
import pyarrow.compute as pc

from reprise.artifacts.files.atomic import replacing
from reprise.artifacts.files.documents import open_table, reading, write_batches

RESPONSE = pa.schema({"response_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.bool_())})
"""Only the files of supervised sets have these columns, after the others."""
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "text": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "answer": pa.string(),
        "source": pa.string(),
        "columns": pa.string(),
        "images": pa.list_(pa.string()),
        "started": pa.string(),
        "messages": pa.string(),
    }
)
_LENGTH = pa.field("length", pa.int32())
# Reading one prompt reads its whole row group.
_ROWS_IN_A_GROUP = 512


@dataclass(frozen=True)
class Prompt:
    row: int
    """Its position in the user's data, from 0. The count goes on through further files and sources."""
    text: str
    token_ids: list[int]
    answer: str
    source: str = ""
    """The row's `data_source`, or else the name of its data set. A reward can be chosen by it."""
    columns: str = "{}"
    """The row's other columns, as a JSON object, for the reward."""
    images: Sequence[str] = ()
    """Their files. In `token_ids`, each has as many tokens as the model makes of it."""
    response_ids: Sequence[int] = ()
    """For `sft`: all that follows the prompt, up to the assistant's last end of turn."""
    loss_mask: Sequence[bool] = ()
    """For each of those, whether it carries loss: the assistant's tokens and their end of turn do."""
    started: str = ""
    """The start of the assistant's turn, with which `text` ends, and which the model continues."""
    messages: str = "[]"
    """What `text` was rendered from, as JSON, for an agent or a judge. Rows for `sft` have none."""


class Prompts(Sequence[Prompt]):
    """The prompts of a Parquet file, which are read only when they are asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open_table(path)
        sizes = (self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups))
        self._starts = [0, *accumulate(sizes)]
        self._columns = [name for name in self._file.schema_arrow.names if name != _LENGTH.name]
        self._held: tuple[int, pa.Table] | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        group = bisect_right(self._starts, chosen) - 1
        (row,) = self._group(group).slice(chosen - self._starts[group], 1).to_pylist()
        return self._prompt(row)

    def __iter__(self) -> Iterator[Prompt]:
        return (self._prompt(row) for group in range(len(self._starts) - 1) for row in self._group(group).to_pylist())

    def longest(self) -> Prompt:
        with reading(self._path):
            lengths = self._file.read([_LENGTH.name]).column(0)
        return self[int(pc.index(lengths, pc.max(lengths)).as_py())]

    def _prompt(self, row: dict[str, Any]) -> Prompt:
        images = tuple(str(self._path.parent / name) for name in row.pop("images", ()))
        return Prompt(**row, images=images)

    def _group(self, group: int) -> pa.Table:
        if self._held is None or self._held[0] != group:
            with reading(self._path):
                self._held = group, self._file.read_row_group(group, self._columns, use_threads=False)
        return self._held[1]


def stored_images(images: pa.ListArray, folder: Path) -> pa.ListArray:
    """Writes the images into the folder, and gives the same lists with their file names."""
    names = []
    for content in images.flatten().to_pylist():
        names.append(f"images/{hashlib.sha256(content).hexdigest()[:32]}.png")
        with replacing(folder / names[-1]) as draft:
            draft.write_bytes(content)
    return pa.ListArray.from_arrays(pc.subtract(images.offsets, images.offsets[0]), pa.array(names, pa.string()))


def write_prompts(prompts: Sequence[Prompt], path: Path) -> None:
    schema = pa.schema([*SCHEMA, *RESPONSE]) if any(prompt.response_ids for prompt in prompts) else SCHEMA
    write_prompt_batches([pa.RecordBatch.from_pylist([asdict(prompt) for prompt in prompts], schema)], path)


def write_prompt_batches(batches: Iterable[pa.RecordBatch], path: Path) -> None:
    """There must be at least one batch."""
    measured = (each.append_column(_LENGTH, pc.list_value_length(each.column("token_ids"))) for each in batches)
    first = next(measured)
    write_batches(chain([first], measured), first.schema, path, _ROWS_IN_A_GROUP)


def read_prompts(path: Path) -> Prompts:
    return Prompts(path)
