"""What a run's folder says of its latest job, which may have gone on without its flow."""

import os
import time
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from reprise.artifacts.events import Event
from reprise.artifacts.jobs import Attempt
from reprise.artifacts.locks import is_locked
from reprise.artifacts.manifests import LOGS

_STAGES = ("train", "convert", "evaluate", "champion", "reference")
_LAST_BYTES = 1 << 18
# A job holds the pool's lease only once it has imported the engines.
_START_SECONDS = 120


class SubmittedJob:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.stage_folder = attempt.folder.parents[1]
        self.stage = self.stage_folder.parent.name
        self.awaited = attempt.folder / "awaited"
        """It is there from the submission until a flow has read how the job ended."""
        self._events = attempt.folder / "events.jsonl"

    @classmethod
    def latest(cls, run_folder: Path) -> "SubmittedJob | None":
        specs = [spec for stage in _STAGES for spec in run_folder.glob(f"{stage}/*/{LOGS}/attempt-*/job.json")]
        return cls(Attempt(max(specs, key=lambda spec: spec.stat().st_mtime_ns).parent)) if specs else None

    @property
    def step(self) -> int:
        """The last that it has trained."""
        steps = (event.step for event in self._last_events() if event.kind == "metrics")
        return max(steps, default=0) if self.stage == "train" else 0

    @property
    def ending(self) -> Event | None:
        return next((each for each in self._last_events() if each.kind in ("stopped", "result", "error")), None)

    @property
    def has_unread_result(self) -> bool:
        return self.awaited.exists() and (ending := self.ending) is not None and ending.kind == "result"

    def is_alive(self) -> bool:
        """To be asked while no flow holds the pool."""
        if self.ending:
            return False
        is_starting = self.awaited.exists() and not self._events.exists() and not self.attempt.stop.exists()
        is_starting = is_starting and time.time() - self.attempt.spec.stat().st_mtime < _START_SECONDS
        return is_starting or is_locked(self.stage_folder.parents[1] / "pool" / "cluster" / "lease")

    def let_save(self, seconds: float) -> int | None:
        """Before a job without a flow is ended. Gives the step of the last checkpoint, if it writes one in time."""
        if not self.is_alive():
            return None
        self.attempt.stop.touch()
        deadline = time.monotonic() + (seconds if self.step else 0)
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        return ending.step if (ending := self.ending) and ending.kind == "stopped" else None

    def _last_events(self) -> list[Event]:
        """A long job's whole log would make `status` slow."""
        events = []
        with suppress(FileNotFoundError), self._events.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LAST_BYTES))
            for line in file:
                with suppress(ValidationError):  # the first and the last may be parts of lines
                    events.append(Event.model_validate_json(line))
        return events
