"""What a run logs to MLflow: a parent run for the pipeline, and a child run for each stage.

It is written to a journal on disk first, so it survives an outage of the server and the death of the flow.
"""

import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from reprise.artifacts.files.documents import Document
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.store.runs import State

PARENT = "reprise.sweep"
"""The tag with the id of the run under which this one is shown."""
Kind = Literal["state", "params", "tags", "metrics", "curve", "undone", "files", "datasets"]


class Entry(Document):
    run: str
    """RUN for the pipeline's MLflow run, and RUN/STAGE/FINGERPRINT for one under it."""
    kind: Kind
    values: dict[str, Any]
    time: float = Field(default_factory=time.time)
    step: int = 0


def undone_times(entries: Iterable[Entry]) -> set[float]:
    """The timestamps of the metric points that these entries take back."""
    return {at for each in entries if each.kind == "undone" for times in each.values.values() for at in times}


class Journal:
    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder
        self.folder = run_folder / "tracking"
        self._file = self.folder / "journal.jsonl"

    def append(self, entry: Entry) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        entry.append_to(self._file)

    def read(self, start: int = 0) -> list[tuple[Entry, int]]:
        """Each entry from that byte on, with the byte at which the next starts."""
        return Entry.read_log(self._file, start)


class Tracker:
    """Writes a run's journal, and skips what it has logged already. Only the holder of the run's lock may have one."""

    def __init__(self, run_folder: Path, wake_sender: Callable[[], object] = lambda: None) -> None:
        self.journal = Journal(run_folder)
        self.pipeline_run = TrackedRun(self, run_folder.name)
        self._wake_sender = wake_sender
        self._logged: dict[tuple[str, Kind, int], dict[str, Any]] = {}
        self.curves: dict[str, list[Entry]] = defaultdict(list)
        self._undone: dict[str, set[float]] = defaultdict(set)
        for entry, _ in self.journal.read():
            self._note(entry)

    def logged(self, run: str, kind: Kind, step: int = 0) -> dict[str, Any]:
        return self._logged.setdefault((run, kind, step), {})

    def write(self, entry: Entry) -> bool:
        """Writes the values that are new, and tells whether there were any."""
        if entry.kind == "curve" and entry.time in self._undone[entry.run]:
            return False
        logged = self.logged(entry.run, entry.kind, entry.step)
        new = {name: value for name, value in entry.values.items() if name not in logged or logged[name] != value}
        if new:
            self.journal.append(entry := entry.model_copy(update={"values": new}))
            self._note(entry)
            if entry.kind == "state":
                self._wake_sender()
        return bool(new)

    def _note(self, entry: Entry) -> None:
        self.logged(entry.run, entry.kind, entry.step).update(entry.values)
        if entry.kind == "curve":
            self.curves[entry.run].append(entry)
        elif entry.kind == "undone":
            self._undone[entry.run] |= (times := undone_times([entry]))
            curves = self.curves.pop(entry.run, [])
            for each in curves:
                self.logged(each.run, "curve", each.step).clear()
            for each in curves:
                if each.time not in times:
                    self._note(each)

    def end_open_runs(self, state: State) -> None:
        for (run, kind, _), logged in list(self._logged.items()):
            if kind == "state" and logged.get("state") == "running":
                TrackedRun(self, run).set_state(state)


class TrackedRun:
    """An MLflow run that is found again by its identity, so a retry continues it."""

    def __init__(self, tracker: Tracker, identity: str) -> None:
        self._tracker = tracker
        self.identity = identity

    def child(self, name: str, fingerprint: str) -> "TrackedRun":
        return TrackedRun(self._tracker, f"{self.identity}/{name}/{fingerprint}")

    def set_state(self, state: State) -> None:
        self._write("state", {"state": state})

    def log_params(self, values: Mapping[str, Any]) -> None:
        self._write("params", _as_text(values))

    def set_tags(self, values: Mapping[str, Any]) -> bool:
        """Tells whether any is new."""
        return self._write("tags", _as_text(values))

    def log_metrics(self, values: Mapping[str, float | None]) -> None:
        """Single figures. One that has changed gets a later point, which is the one that MLflow shows."""
        self._write("metrics", {legal_name(name): value for name, value in values.items()})

    def log_curves(self, values: Mapping[str, float | None], at: float, step: int) -> bool:
        """Tells whether any is new. A step keeps its first value until it is undone."""
        logged = self._tracker.logged(self.identity, "curve", step)
        new = {legal_name(name): value for name, value in values.items() if legal_name(name) not in logged}
        return self._write("curve", new, time=at, step=step)

    def undo_curves(self, after: int, at: float, sparing: Collection[float] = ()) -> None:
        """Takes back the points of later steps, once for each `at`. They are known by their times, and stay out."""
        if (cause := repr(at)) not in self._tracker.logged(self.identity, "undone"):
            times = {each.time for each in self._tracker.curves[self.identity] if each.step > after}
            self._write("undone", {cause: sorted(times - set(sparing))})

    def log_datasets(self, datasets: Mapping[str, Mapping[str, str]]) -> None:
        """By name: its `digest`, its `source`, its `use`, and any `config_name`, `split` and `revision`."""
        self._write("datasets", datasets)

    def log_file(self, path: Path) -> None:
        """The file must be in the run's folder."""
        if path.exists():
            name = path.relative_to(self._tracker.journal.run_folder).as_posix()
            self._write("files", {name: hashlib.sha256(path.read_bytes()).hexdigest()})

    def _write(self, kind: Kind, values: Mapping[str, Any], **when: Any) -> bool:
        return self._tracker.write(Entry(run=self.identity, kind=kind, values=dict(values), **when))


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return {legal_name(name): without_secrets(str(value)) for name, value in values.items()}


def legal_name(name: str) -> str:
    """MLflow refuses names such as `pass@1`."""
    return re.sub(r"[^\w /.:-]", "_", name.replace("@", "_at_"))
