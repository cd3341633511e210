"""`Sample`, one response with its reward, and the table of samples: the trainer's batch, and the stored record."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from reprise.artifacts.files.atomic import replacing
from reprise.artifacts.files.documents import write_batches, write_table

SCHEMA = pa.schema(
    {
        "group": pa.int64(),
        "row": pa.int64(),
        "prompt": pa.string(),
        "response": pa.string(),
        "answer": pa.string(),
        "reward": pa.float32(),
        "cut_off": pa.bool_(),
        "prompt_ids": pa.list_(pa.int32()),
        "response_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "versions": pa.list_(pa.int32()),
        "inserted": pa.list_(pa.int32()),
        "reference_logprobs": pa.list_(pa.float32()),
        "error": pa.string(),
        "right": pa.bool_(),
        "credit": pa.float32(),
        "final_answer": pa.string(),
        "reward_parts": pa.map_(pa.string(), pa.float32()),
        "images": pa.list_(pa.string()),
        "experts": pa.large_binary(),
        "sequence_starts": pa.list_(pa.int32()),
        "conversations": pa.large_string(),
    }
)
# Only the trainer needs these, and they are many times the size of the rest.
_NOT_STORED = ("experts",)
_BYTES_IN_A_ROW_GROUP = 16 << 20
TRAINED, FILTERED, EVALUATED = "rollouts", "filtered", "evaluations"


@dataclass(frozen=True)
class Sample:
    """One response to one prompt. `response` is the model's, and `answer` is the gold answer from the data."""

    group: int
    """Samples of one group have the same prompt. In training, this is the prompt's index in the run's order."""
    row: int
    prompt: str
    response: str
    answer: str
    reward: float | None
    """None if the reward or the episode failed. Such a sample is not trained on."""
    cut_off: bool
    prompt_ids: list[int]
    response_ids: Sequence[int]
    logprobs: Sequence[float]
    """The generator's log-probability of each token that the model wrote, at the sampling temperature."""
    versions: Sequence[int]
    """For each of those tokens, the weight version that wrote it: the number of steps trained until then."""
    masked_positions: Sequence[int] = field(default_factory=list)
    """The loss mask: the positions in `response_ids` of tokens that the model did not write. Stored as `inserted`."""
    reference_logprobs: list[float] | None = None
    """As `logprobs`, from a reference model with devices of its own."""
    error: str | None = None
    right: bool = False
    """What accuracy counts. A sample without a reward is never right."""
    final_answer: str | None = None
    """What the reward took as the answer, in a normal form. None if there is none, or if the reward does not say."""
    reward_parts: dict[str, float] = field(default_factory=dict)
    """If the reward is a sum: each part's score, before its weight."""
    images: Sequence[str] = field(default_factory=list)
    """The files of the prompt's images."""
    experts: bytes | None = None
    """For each token of the prompt and the response but the last, and each layer: the generator's experts, as int16."""
    sequence_starts: Sequence[int] = field(default_factory=list)
    """Only for an agent, whose episode may be several token sequences. `prompt_ids` and then `response_ids` hold them
    one after another, and each starts at one of these positions. `experts` has those of each in turn."""
    conversations: str | None = None
    """Only for an agent: a JSON list with the messages of each branch of its episode."""
    credit: float | None = None
    """What evaluation averages in place of `right`, once it is clipped to 0..1. None if `right` says it all."""

    @property
    def inserted_tokens(self) -> int:
        """Those that count towards `rollout.max_new_tokens`, though the model did not write them."""
        return 0 if self.sequence_starts else len(self.masked_positions)


def scored(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.reward is not None]


def to_table(samples: Sequence[Sample]) -> pa.Table:
    return pa.Table.from_pylist([{**vars(sample), "inserted": sample.masked_positions} for sample in samples], SCHEMA)


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables) if tables else SCHEMA.empty_table()


def copied(table: pa.Table) -> pa.Table:
    """For as long as any part of a table from Ray's object store is held, the store can neither free nor spill it."""
    return pa.Table.from_batches([pa.concat_batches(table.to_batches())])


def scored_rows(table: pa.Table) -> pa.Table:
    return table.filter(table["reward"].is_valid()) if table["reward"].null_count else table


def from_table(table: pa.Table) -> list[Sample]:
    """Leaves out the further columns that an evaluation stores."""
    rows = table.select([name for name in table.column_names if name in SCHEMA.names]).to_pylist()
    for row in rows:
        row.update(reward_parts=dict(row["reward_parts"]), masked_positions=row.pop("inserted", []))
    return [Sample(**row) for row in rows]


class SampleFiles:
    """The samples of one train stage's folder, by step."""

    def __init__(self, stage_folder: Path) -> None:
        self._root = stage_folder

    def path(self, kind: str, step: int) -> Path:
        return self._root / kind / f"step-{step:06d}.parquet"

    def write(self, kind: str, step: int, samples: pa.Table) -> None:
        if len(samples):
            write_table(samples.drop_columns(_NOT_STORED), self.path(kind, step))

    def write_groups(self, kind: str, step: int, groups: Iterable[pa.Table]) -> None:
        """As `write`, with only a few megabytes of the samples in memory at a time."""
        schema = pa.schema([field for field in SCHEMA if field.name not in _NOT_STORED])
        write_batches(_in_row_groups(groups), schema, self.path(kind, step), rows_in_a_group=1 << 20)

    def go_on_from(self, step: int, stage_folder: Path) -> None:
        """Keeps just the samples that led to this step's checkpoint in `stage_folder`. Later steps are made again."""
        is_own = stage_folder == self._root
        for number, file in _files(self._root):
            if number > step or not is_own:
                file.unlink()
        for number, file in _files(stage_folder):
            # Another folder's evaluations may be of other rows, under the same name.
            if number <= step and not is_own and not file.is_relative_to(stage_folder / EVALUATED):
                with replacing(self._root / file.relative_to(stage_folder)) as copy:
                    shutil.copyfile(file, copy)


def _in_row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    held, size = [], 0
    for table in tables:
        held += copied(table.drop_columns(_NOT_STORED)).to_batches()
        if (size := size + held[-1].nbytes) > _BYTES_IN_A_ROW_GROUP:
            yield pa.concat_batches(held)
            held, size = [], 0
    if held:
        yield pa.concat_batches(held)


def _files(stage_folder: Path) -> list[tuple[int, Path]]:
    files = [file for kind in (TRAINED, FILTERED, EVALUATED) for file in (stage_folder / kind).rglob("step-*.parquet")]
    return [(int(number), file) for file in files if (number := file.stem.removeprefix("step-")).isdecimal()]
