"""Queries over a run's stored responses. They read one file at a time, and only the columns that they need."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.documents import DamagedError, open_table, reading
from reprise.artifacts.formats.rollouts import EVALUATED, FILTERED, SCHEMA, TRAINED
from reprise.artifacts.store.results import PhaseResults

T = TypeVar("T")
_STORED = (
    *("group", "row", "prompt", "response", "answer", "reward", "right", "cut_off", "final_answer", "error"),
    *("reward_parts", "conversations"),
)
SHOWN = pa.schema([("step", pa.int64()), ("kind", pa.string()), ("source", pa.string()), *map(SCHEMA.field, _STORED)])
"""The columns of a query's result."""
_GROUPS_OF_A_PROMPT = 12
Range = tuple[float, float]


class StepFile(NamedTuple):
    step: int
    kind: str
    """`trained`, `filtered`, `validation` or `evaluation`."""
    path: Path


@dataclass(frozen=True)
class Query:
    """Ranges include both ends."""

    steps: Range | None = None
    reward: Range | None = None
    source: str | None = None
    label: str | None = None
    text: str | None = None
    row: int | None = None
    failed: bool = False


class StoredSamples:
    """Those of a phase's training, or of one held-out set. A damaged file is passed over, and noted in `damaged`."""

    def __init__(self, phase: PhaseResults, held_out: str | None = None) -> None:
        self.damaged: set[Path] = set()
        prompts, train = phase.prompt_files(), phase.folder("train")
        if held_out is None:
            self.prompts = prompts.get("train")
            files = [*_steps(train, TRAINED, "trained"), *_steps(train, FILTERED, "filtered")]
        elif own := prompts.get(f"eval/{held_out}"):
            self.prompts = own
            files = _evaluated(phase, held_out)
        elif own := prompts.get(key := f"validation/{held_out.removeprefix('validation/')}"):
            self.prompts = own
            files = _steps(train, f"{EVALUATED}/{key}", "validation")
        else:
            known = ", ".join(name.removeprefix("eval/") for name in prompts if name != "train") or "none"
            raise InputError(f"Run {phase.run.id} has no held-out set `{held_out}`. It has: {known}.")
        self.files = sorted(files)

    def matches(self, query: Query) -> Iterator[tuple[StepFile, pa.Table]]:
        """For each file with any, the `place`, `group`, `row` and `reward` of the responses that match."""
        columns = [
            "group",
            "row",
            "reward",
            *["answer"] * bool(query.label),
            *["prompt", "response"] * bool(query.text),
        ]
        for file in self.files:
            if (not query.steps or query.steps[0] <= file.step <= query.steps[1]) and (
                table := self._read(file, columns)
            ):
                found = table.select(["group", "row", "reward"]).append_column("place", pa.arange(0, len(table)))
                if conditions := list(self._conditions(query, table)):
                    found = found.filter(reduce(pc.and_, conditions))
                if len(found):
                    yield file, found

    def rows(self, file: StepFile, places: Sequence[int] | pa.ChunkedArray) -> pa.Table:
        if not (table := self._read(file, _STORED)):
            return SHOWN.empty_table()
        table = table.take(places)
        sources = self._sources["source"].take(pc.index_in(table["row"], self._sources["row"]))
        own = [pa.repeat(file.step, len(table)), pa.repeat(file.kind, len(table)), sources]
        return pa.table([*own, *table.columns], schema=SHOWN)

    def selection(self, query: Query, most: int) -> tuple[pa.Table, int]:
        """About `most` of the matches, and their number. It has whole groups, and follows prompts through the steps."""
        found = list(self.matches(query))
        if not found:
            return SHOWN.empty_table(), 0
        numbered = [each.append_column("file", pa.repeat(index, len(each))) for index, (_, each) in enumerate(found)]
        everything, places, left = pa.concat_tables(numbered), defaultdict[int, list[int]](list), most
        # By a hash, so that the same prompts are shown for every run on this data.
        rows = sorted(everything["row"].unique().to_pylist(), key=digest_of)[:most]
        groups = everything.filter(pc.is_in(everything["row"], pa.array(rows, pa.int64())))
        by_row = defaultdict(list)
        for group in (
            groups.group_by(["row", "file", "group"], use_threads=False).aggregate([("place", "list")]).to_pylist()
        ):
            by_row[group["row"]].append(group)
        for row in rows:
            chosen = by_row[row] if len(everything) <= most else spread(by_row[row], _GROUPS_OF_A_PROMPT)
            for group in chosen if left > 0 else ():
                places[group["file"]] += group["place_list"]
                left -= len(group["place_list"])
        tables = [self.rows(found[index][0], sorted(places[index])) for index in sorted(places)]
        return pa.concat_tables(tables), len(everything)

    def some_groups(self, most: int, steps: Range | None = None, only_mixed: bool = False) -> pa.Table:
        """Up to so many whole groups, spread evenly over all, or over those whose rewards differ."""
        found, groups = list(self.matches(Query(steps=steps))), []
        for index, (_, each) in enumerate(found):
            kinds = each.group_by("group", use_threads=False).aggregate([("reward", "count_distinct")])
            kept = kinds.filter(pc.greater(kinds["reward_count_distinct"], 1)) if only_mixed else kinds
            groups += [(index, group) for group in kept["group"].to_pylist()]
        chosen = defaultdict(list)
        for index, group in spread(groups, most):
            chosen[index].append(group)
        tables = [SHOWN.empty_table()]
        for index, own in chosen.items():
            file, each = found[index]
            tables.append(self.rows(file, each.filter(pc.is_in(each["group"], pa.array(own, pa.int64())))["place"]))
        return pa.concat_tables(tables)

    @property
    def sources(self) -> list[str]:
        return sorted(self._sources["source"].unique().to_pylist())

    @cached_property
    def _sources(self) -> pa.Table:
        """A response has only its row's number, and the checked prompts have the row's source."""
        if self.prompts:
            with suppress(DamagedError), reading(self.prompts):
                return open_table(self.prompts).read(["row", "source"]).combine_chunks()
        return pa.schema({"row": pa.int64(), "source": pa.string()}).empty_table()

    def _conditions(self, query: Query, table: pa.Table) -> Iterator[pa.ChunkedArray]:
        if query.reward:
            low, high = (pa.scalar(end, pa.float32()) for end in query.reward)  # as rewards are stored
            yield pc.and_(pc.greater_equal(table["reward"], low), pc.less_equal(table["reward"], high))
        if query.failed:
            yield table["reward"].is_null()
        if query.row is not None:
            yield pc.equal(table["row"], query.row)
        if query.source:
            yield pc.is_in(table["row"], self._sources.filter(pc.equal(self._sources["source"], query.source))["row"])
        if query.label:
            yield pc.equal(pc.utf8_lower(table["answer"]), pc.utf8_lower(query.label))
        if query.text:
            yield pc.or_(
                *(pc.match_substring(table[name], query.text, ignore_case=True) for name in ("prompt", "response"))
            )

    def _read(self, file: StepFile, columns: Collection[str]) -> pa.Table | None:
        """A column that the file lacks is null."""
        try:
            with reading(file.path):
                table = open_table(file.path).read(list(columns))
        except DamagedError:
            self.damaged.add(file.path)
            return None
        schema = pa.schema(map(SCHEMA.field, columns))
        own = [
            table[each.name] if each.name in table.column_names else pa.nulls(len(table), each.type) for each in schema
        ]
        return pa.table(own, schema=schema)


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Up to so many, evenly from the first to the last."""
    if len(items) <= most:
        return items
    return [items[index * (len(items) - 1) // max(1, most - 1)] for index in range(most)]


def _steps(stage_folder: Path | None, folder: str, kind: str) -> list[StepFile]:
    files = (stage_folder / folder).glob("step-*.parquet") if stage_folder else ()
    return [StepFile(int(step), kind, file) for file in files if (step := file.stem.removeprefix("step-")).isdecimal()]


def _evaluated(phase: PhaseResults, name: str) -> list[StepFile]:
    """The starting model's responses count as those of step 0, and the export's as those of its checkpoint's step."""
    files, scored, trained = [], phase.folder("evaluate"), phase.manifest("train")
    for step, suffix in [(0, ".baseline"), (trained.output["step"] if trained else 1, "")]:
        if scored and (file := scored / f"{name}{suffix}.parquet").exists():
            files.append(StepFile(step, "evaluation", file))
    during = _steps(phase.folder("train"), f"{EVALUATED}/{name}", "evaluation")
    return files + [each for each in during if each.step not in {final.step for final in files}]
