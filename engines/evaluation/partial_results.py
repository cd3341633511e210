"""One model's responses to one set, stored as they come, so that a job that is killed loses only seconds."""

import asyncio
import uuid
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from reprise.artifacts.files.documents import DamagedError, read_table, write_table

DRAFTS = "drafts"
_SECONDS_BETWEEN_SAVES = 3


class PartialResults:
    """Rows with the same `group` respond to the same prompt, and are stored together. `done` has those groups."""

    def __init__(self, folder: Path, target: Path) -> None:
        self.done: set[int] = set()
        self._folder = folder
        self._target = target
        self._saved: list[pa.Table] = []
        self._new: list[pa.Table] = []
        for file in (target, *sorted(folder.glob("*.parquet"))):
            with suppress(DamagedError):
                self._take(read_table(file))

    def __enter__(self) -> "PartialResults":
        return self

    def __exit__(self, *_: object) -> None:
        self._save()

    def add(self, responses: pa.Table) -> None:
        if not self._new:
            asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_SAVES, self._save)
        self._new.append(responses)

    def table(self) -> pa.Table:
        # Responses that an earlier release stored have fewer columns.
        return pa.concat_tables([*self._saved, *self._new], promote_options="default").sort_by("group")

    def finish(self) -> None:
        write_table(self.table(), self._target)

    def _take(self, earlier: pa.Table) -> None:
        unwanted = set(self.done)
        if "reward" in earlier.column_names:  # one that failed may work this time
            unwanted |= set(earlier["group"].filter(earlier["reward"].is_null()).to_pylist())
        kept = earlier.filter(pc.invert(pc.is_in(earlier["group"], pa.array(unwanted, pa.int64()))))
        self._saved.append(kept)
        self.done |= set(kept["group"].to_pylist())

    def _save(self) -> None:
        if self._new:
            write_table(pa.concat_tables(self._new), self._folder / f"{uuid.uuid4().hex}.parquet")
            self._saved += self._new
            self._new = []
