"""The MLflow server: finding its runs, and sending it a run's journal from where the last sender stopped."""

import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from itertools import groupby

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from requests import RequestException

from reprise.artifacts.errors import EngineError, InputError, RepriseError
from reprise.artifacts.faults import service_error, status_of
from reprise.artifacts.files.documents import DamagedError, Document
from reprise.artifacts.files.locks import locked
from reprise.artifacts.recipe.sections.data import HUB_PREFIX
from reprise.artifacts.redaction import without_credentials
from reprise.artifacts.tracking.journal import PARENT, Entry, Journal, undone_times

EXPERIMENT = "reprise"
TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_IDENTITY = "reprise.id"
# MLflow's own defaults hold each call to a dead server for four minutes. These retry within seconds.
_CLIENT_DEFAULTS = {
    TIMEOUT_VARIABLE: "30",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "5",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
LOG_IN = (
    "Set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, for a user who may edit the "
    "experiment and the registered model."
)
_SHOWN_CHARACTERS = 600
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # or its pages open on traces of agents


class MlflowServer:
    def __init__(self, uri: str) -> None:
        for name, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        self.uri = uri
        self.is_own = False
        """Whether it is the server that the workspace has started."""
        self._ids: dict[str, str] = {}
        self._making_a_run = threading.RLock()

    @classmethod
    def from_environment(cls) -> "MlflowServer":
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            raise InputError("MLFLOW_TRACKING_URI is not set. Set it for the worker, or use that of `reprise up`.")
        return cls(uri)

    @cached_property
    def client(self) -> MlflowClient:
        return MlflowClient(self.uri, registry_uri=self.uri)

    @cached_property
    def experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        if not (found := self.client.get_experiment_by_name(name)):
            with ignoring("RESOURCE_ALREADY_EXISTS"):  # another run has just made it
                return self.client.create_experiment(name, tags=_FOR_TRAINING)
            found = self.client.get_experiment_by_name(name)
        if not found or found.lifecycle_stage != "active":
            restoring = f"`mlflow experiments restore -x {found.experiment_id if found else 'ID'}`"
            raise InputError(
                f"MLflow's experiment `{name}` has been deleted. Bring it back with {restoring}, or name another in "
                "MLFLOW_EXPERIMENT_NAME."
            )
        return found.experiment_id

    def find_run(self, identity: str) -> str | None:
        if identity not in self._ids:
            for found in self.client.search_runs([self.experiment], f"tags.`{_IDENTITY}` = '{identity}'")[:1]:
                self._ids[identity] = found.info.run_id
        return self._ids.get(identity)

    def ensure_run(self, identity: str, started: float) -> str:
        with self._making_a_run:  # by a stage, and by the thread that sends the journal
            if self.find_run(identity) is None:
                run, *stage = identity.split("/")
                tags = {_IDENTITY: identity} | ({"mlflow.parentRunId": self.ensure_run(run, started)} if stage else {})
                made = self.client.create_run(self.experiment, int(started * 1000), tags, stage[0] if stage else run)
                self._ids[identity] = made.info.run_id
        return self._ids[identity]

    def forget_run(self, identity: str) -> None:
        """Call it when the run has been deleted."""
        self._ids.pop(identity, None)

    def page_of(self, identity: str) -> str | None:
        """None while the run is not there yet, and for a store that serves no pages."""
        if identity not in self._ids or not self.uri.startswith("http"):
            return None
        root = without_credentials(self.uri).rstrip("/")
        return f"{root}/#/experiments/{self.experiment}/runs/{self._ids[identity]}?workflowType=machine_learning"


@contextmanager
def mlflow_errors(purpose: str, lasting: type[RepriseError] = EngineError) -> Iterator[None]:
    """Covers the artifact store too, which the client reaches over HTTP, through boto3 or as a folder."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (MlflowException, RequestException, Boto3Error, BotoCoreError, ClientError) as error:
        status = status_of(error)
        # With no reply at all, MLflow's own status is 500.
        if isinstance(error, MlflowException) and not isinstance(error.__context__, RequestException):
            status = error.get_http_status_code()
        advice = LOG_IN if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) else ""
        problem = f"MLflow could not {purpose}: {' '.join(str(error).split())[:_SHOWN_CHARACTERS].rstrip('.')}."
        raise service_error(problem, status or error, advice, lasting) from None


@contextmanager
def ignoring(error_code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise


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
                self._server.client.delete_tag(old, _IDENTITY)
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
            if parent := next((each.values[PARENT] for each in entries if PARENT in each.values), None):
                client.set_tag(run, "mlflow.parentRunId", self._server.ensure_run(parent, first.time))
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
