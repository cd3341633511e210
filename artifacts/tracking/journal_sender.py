"""Sends a run's journal to MLflow, from where the last sender stopped."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from reprise.artifacts.files.documents import DamagedError, Document
from reprise.artifacts.files.locks import locked
from reprise.artifacts.recipe.data import HUB_PREFIX
from reprise.artifacts.tracking.journal import Entry, Journal, undone_times
from reprise.artifacts.tracking.server import MlflowServer

_STATUS = {"completed": "FINISHED", "skipped": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
_BATCHED = ("params", "tags", "metrics", "curve")
_LONGEST_DIGEST = 36


class _Cursor(Document):
    mlflow_run: str
    bytes: int = 0
    files: list[Entry] = []
    """Those that the artifact store has not taken yet. It can be down alone, and must not hold up the rest."""


class JournalSender:
    def __init__(self, journal: Journal, server: MlflowServer, log_warning: Callable[[str], None]) -> None:
        self._journal = journal
        self._server = server
        self._log_warning = log_warning
        self._mark = journal.folder / "sent.json"

    def send(self) -> None:
        """Raises if anything could not be sent. The next call goes on from there."""
        if not self._journal.folder.exists():
            return
        with locked(self._journal.folder / "lock"):
            sent = self._read_cursor()
            for entries, end in _batches(self._journal.read(sent.bytes)):
                if entries[0].kind != "undone":
                    self._deliver(entries, sent)
                elif undone_times(entries):
                    self._replace_run(entries[0].run, end, sent)
                sent.bytes = end
                sent.write(self._mark)
            while sent.files:
                self._send_unless_refused(sent.files[:1])
                del sent.files[0]
                sent.write(self._mark)

    def _deliver(self, entries: Sequence[Entry], sent: _Cursor) -> None:
        if entries[0].kind != "files":
            self._send_unless_refused(entries)
        elif sent.files or not self._try_send(entries[0]):
            sent.files.append(entries[0])

    def _replace_run(self, identity: str, until: int, sent: _Cursor) -> None:
        """MLflow cannot delete metric points, so the run is replaced by a new one with all that still holds."""
        own = [(each, end) for each, end in self._journal.read() if each.run == identity and end <= until]
        undone = undone_times(each for each, _ in own)
        if old := self._server.find_run(identity):
            try:
                self._server.client.delete_run(old)
            except MlflowException as error:
                if error.error_code != "PERMISSION_DENIED":  # else waiting would not help
                    raise
                self._server.client.update_run(old, "KILLED", name="undone")
                self._server.client.delete_tag(old, "reprise.id")
            self._server.forget_run(identity)
        kept = [(each, end) for each, end in own if each.kind != "curve" or each.time not in undone]
        for entries, _ in _batches((each, end) for each, end in kept if each.kind != "undone"):
            self._deliver(entries, sent)

    def _read_cursor(self) -> _Cursor:
        """Another server, or one that has lost the run, gets all of it."""
        run = self._server.ensure_run(self._journal.run_folder.name, self._journal.folder.stat().st_mtime)
        with suppress(FileNotFoundError, DamagedError):
            if (sent := _Cursor.read(self._mark)).mlflow_run == run:
                return sent
        return _Cursor(mlflow_run=run)

    def _try_send(self, entry: Entry) -> bool:
        with suppress(Exception):
            self._send([entry])
            return True
        return False

    def _send_unless_refused(self, entries: Sequence[Entry]) -> None:
        """An entry that MLflow refuses is skipped with a warning, since it would hold up all that follows."""
        try:
            self._send(entries)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            if len(entries) == 1:
                return self._log_warning(f"MLflow refused a part of the record: {error}")
            for entry in entries:
                self._send_unless_refused([entry])

    def _send(self, entries: Sequence[Entry]) -> None:
        first, client = entries[0], self._server.client
        run = self._server.ensure_run(first.run, first.time)
        if first.kind == "state" and first.values["state"] == "running":
            client.update_run(run, "RUNNING")
        elif first.kind == "state":
            client.set_terminated(run, _STATUS[first.values["state"]], int(first.time * 1000))
        elif first.kind == "files":
            for name in first.values:
                if (file := self._journal.run_folder / name).exists():
                    client.log_artifact(run, str(file))
        elif first.kind == "datasets":
            client.log_inputs(run, [_dataset(name, **facts) for name, facts in first.values.items()])
        else:
            named = [(each, name, value) for each in entries for name, value in each.values.items()]
            client.log_batch(
                run,
                # With their own time, so that MLflow drops a point that is sent twice. JSON has NaN as None.
                metrics=[
                    Metric(name, math.nan if value is None else value, int(each.time * 1000), each.step)
                    for each, name, value in named
                    if each.kind in ("metrics", "curve")
                ],
                params=[Param(name, value) for each, name, value in named if each.kind == "params"],
                tags=list({name: RunTag(name, value) for each, name, value in named if each.kind == "tags"}.values()),
                synchronous=True,
            )


def _batches(journal: Iterable[tuple[Entry, int]]) -> Iterator[tuple[Sequence[Entry], int]]:
    """What one call can send, with the byte at which it ends."""
    for _, group in groupby(journal, lambda each: (each[0].run, each[0].kind in _BATCHED or each[1])):
        entries, ends = zip(*group, strict=True)
        yield entries, ends[-1]


def _dataset(name: str, digest: str, source: str, use: str, **choices: str) -> DatasetInput:
    kind, origin = "local", {"uri": source}
    if source.startswith(HUB_PREFIX):
        kind, origin = "hugging_face", {"path": source.removeprefix(HUB_PREFIX)}
    dataset = Dataset(name, digest[:_LONGEST_DIGEST], kind, json.dumps(origin | choices))
    return DatasetInput(dataset, [InputTag("mlflow.data.context", use)])
