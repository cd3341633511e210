"""What a run has to tell MLflow, kept on disk: it outlasts an outage of the server, and the death of the flow."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from reprise.artifacts.documents import Document, require_known_format

Kind = Literal["state", "params", "tags", "metrics", "curve", "undone", "files", "datasets"]


class Entry(Document):
    run: str
    """RUN for the pipeline's MLflow run, and RUN/STAGE/FINGERPRINT for one under it."""
    kind: Kind
    values: dict[str, Any]
    time: float = Field(default_factory=time.time)
    step: int = 0


def undone_times(entries: Iterable[Entry]) -> set[float]:
    """Of the points that these entries take back."""
    return {at for each in entries if each.kind == "undone" for times in each.values.values() for at in times}


class Journal:
    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder
        self.folder = run_folder / "tracking"
        self._file = self.folder / "journal.jsonl"

    def append(self, entry: Entry) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="utf-8") as file:
            # The break comes first too, in case a killed writer has left half a line.
            file.write(f"\n{entry.model_dump_json()}\n")

    def read(self, start: int = 0) -> list[tuple[Entry, int]]:
        """Each entry from that byte on, with the byte at which the next starts."""
        entries = []
        with suppress(FileNotFoundError), self._file.open("rb") as file:
            file.seek(start)
            while (line := file.readline()).endswith(b"\n"):
                with suppress(ValidationError):
                    entries.append((Entry.model_validate_json(line), file.tell()))
        for entry, _ in entries:
            require_known_format(entry.format, self._file)
        return entries
