"""The event log: how a job tells the flow what happens, without knowing Prefect or MLflow."""

import time
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from reprise.artifacts.files.documents import Document
from reprise.artifacts.redaction import without_secrets

_LATEST_BYTES = 1 << 18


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
        self.path = path
        self._cursor = 0

    def append(self, event: Event) -> None:
        # Secrets are hidden here, since the flow that reads the log may not know the job's.
        event.model_copy(update={"message": without_secrets(event.message)}).append_to(self.path)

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
        found = Event.read_log(self.path, self._cursor)
        if found:
            self._cursor = found[-1][1]
        return [event for event, _ in found]

    def read_latest(self) -> list[Event]:
        """The events near the end. A long job's whole log would make `reprise status` slow."""
        size = self.path.stat().st_size if self.path.exists() else 0
        return [event for event, _ in Event.read_log(self.path, max(0, size - _LATEST_BYTES))]
