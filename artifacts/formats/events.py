"""The event log: how a job tells the flow what happens, without knowing Prefect or MLflow."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from reprise.artifacts.files.documents import Document, require_known_format
from reprise.artifacts.redaction import without_secrets


class Event(Document):
    kind: Literal["progress", "warning", "alarm", "metrics", "started", "stopped", "result", "error"]
    time: float = Field(default_factory=time.time)
    message: str = ""
    step: int = 0
    values: dict[str, Any] = {}
    log: Path | None = None


class EventLog:
    """One process appends, and any other reads on from where it stopped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cursor = 0

    def append(self, event: Event) -> None:
        event = event.model_copy(update={"message": without_secrets(event.message)})  # the flow may not know the job's
        with self._path.open("a", encoding="utf-8") as file:
            # The break comes first too, in case a full disk or a kill has left half a line.
            file.write(f"\n{event.model_dump_json()}\n")

    def progress(self, message: str) -> None:
        self.append(Event(kind="progress", message=message))

    def warning(self, message: str) -> None:
        self.append(Event(kind="warning", message=message))

    def alarm(self, name: str, step: int, message: str) -> None:
        self.append(Event(kind="alarm", step=step, message=message, values={"name": name}))

    def started(self, step: int) -> None:
        """Training goes on after this step. Whatever was trained beyond it is undone."""
        self.append(Event(kind="started", step=step))

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self.append(Event(kind="metrics", step=step, values=values))

    def read_new(self) -> list[Event]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._cursor)
            unread = file.read()
        whole_lines = unread[: unread.rfind(b"\n") + 1]
        self._cursor += len(whole_lines)
        events = []
        for line in whole_lines.splitlines():
            with suppress(ValidationError):
                events.append(Event.model_validate_json(line))
        for event in events:
            require_known_format(event.format, self._path)
        return events
