"""The record in MLflow: a run for the pipeline, and one under it for each stage."""

import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from reprise.artifacts.runs import State

EXPERIMENT = "reprise"
_STATUS = {"running": "RUNNING", "completed": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
_SECONDS_BETWEEN_TRIES = 15
_IDENTITY = "reprise.id"


def legal_name(name: str) -> str:
    """MLflow refuses names such as `pass@1`."""
    return re.sub(r"[^\w /.:-]", "_", name.replace("@", "_at_"))


class Tracker:
    """Writes wait in order while MLflow is down, and go out when it is back. They never raise."""

    def __init__(self, uri: str, warn: Callable[[str], None]) -> None:
        # MLflow's defaults hold each call to a dead server for four minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        self.client = MlflowClient(uri, registry_uri=uri)
        self._warn = warn
        self._waiting: deque[Callable[[], object]] = deque()
        self._next_try = 0.0

    def write(self, operation: Callable[[], object]) -> None:
        self._waiting.append(operation)
        if time.monotonic() >= self._next_try:
            self.flush()

    def flush(self) -> bool:
        """Tells whether the record is complete."""
        while self._waiting:
            try:
                self._waiting[0]()
            except (MlflowException, OSError) as error:
                if not _is_refusal(error):
                    if not self._next_try:
                        self._warn("MLflow does not answer. The run goes on, and its record catches up.")
                    self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
                    return False
                self._warn(f"MLflow refused a part of the record: {error}")
            self._waiting.popleft()
        self._next_try = 0.0
        return True

    def experiment_id(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        experiment = self.client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self.client.create_experiment(name)


def _is_refusal(error: Exception) -> bool:
    """Sending the same again would not help, and would hold up all that follows."""
    return isinstance(error, MlflowException) and error.error_code == "INVALID_PARAMETER_VALUE"


class TrackedRun:
    """An MLflow run that is found again by its identity, so a retry continues it."""

    def __init__(self, tracker: Tracker, name: str, identity: str, parent: "TrackedRun | None" = None) -> None:
        self._tracker = tracker
        self._client = tracker.client
        self._name = name
        self._identity = identity
        self._parent = parent
        self._id: str | None = None

    @property
    def id(self) -> str:
        if self._id is None:
            experiment = self._tracker.experiment_id()
            found = self._client.search_runs([experiment], f"tags.`{_IDENTITY}` = '{self._identity}'")
            tags = {_IDENTITY: self._identity} | ({"mlflow.parentRunId": self._parent.id} if self._parent else {})
            run = found[0] if found else self._client.create_run(experiment, tags=tags, run_name=self._name)
            self._id = run.info.run_id
        return self._id

    def child(self, name: str, fingerprint: str) -> "TrackedRun":
        return TrackedRun(self._tracker, name, f"{self._identity}/{name}/{fingerprint}", parent=self)

    def set_state(self, state: State) -> None:
        if state == "running":
            self._tracker.write(lambda: self._client.update_run(self.id, _STATUS[state]))
        else:
            ended = int(time.time() * 1000)
            self._tracker.write(lambda: self._client.set_terminated(self.id, _STATUS[state], ended))

    def log_params(self, values: Mapping[str, Any]) -> None:
        self._log(params=[Param(legal_name(name), str(value)) for name, value in values.items()])

    def set_tags(self, values: Mapping[str, Any]) -> None:
        self._log(tags=[RunTag(legal_name(name), str(value)) for name, value in values.items()])

    def log_metrics(self, values: Mapping[str, float | None], at: float, step: int = 0) -> None:
        """With their own time, so that MLflow drops a point that is sent twice. JSON has NaN as None."""
        self._log(
            metrics=[
                Metric(legal_name(name), math.nan if value is None else value, int(at * 1000), step)
                for name, value in values.items()
            ]
        )

    def log_file(self, path: Path) -> None:
        self._tracker.write(lambda: self._client.log_artifact(self.id, str(path)) if path.exists() else None)

    def _log(self, **entries: Any) -> None:
        self._tracker.write(lambda: self._client.log_batch(self.id, synchronous=True, **entries))
