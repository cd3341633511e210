"""The MLflow server: its client, its runs by identity, and the addresses of its pages."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from reprise.artifacts.errors import EngineError, InputError, TransientError
from reprise.artifacts.redaction import without_credentials

EXPERIMENT = "reprise"
_IDENTITY = "reprise.id"
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # or its pages open on traces of agents


class MlflowServer:
    def __init__(self, uri: str) -> None:
        # MLflow's defaults hold each call to a dead server for four minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        self._uri = uri
        self._ids: dict[str, str] = {}
        self._making_a_run = threading.RLock()

    @classmethod
    def from_environment(cls) -> "MlflowServer":
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            raise InputError("MLFLOW_TRACKING_URI is not set. Set it for the worker, or use that of `reprise up`.")
        return cls(uri)

    @cached_property
    def client(self) -> MlflowClient:
        return MlflowClient(self._uri, registry_uri=self._uri)

    @cached_property
    def experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        found = self.client.get_experiment_by_name(name)
        return found.experiment_id if found else self.client.create_experiment(name, tags=_FOR_TRAINING)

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
        if identity not in self._ids or not self._uri.startswith("http"):
            return None
        root = without_credentials(self._uri).rstrip("/")
        return f"{root}/#/experiments/{self.experiment}/runs/{self._ids[identity]}?workflowType=machine_learning"


@contextmanager
def mlflow_errors(purpose: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        status = error.get_http_status_code()  # 500 also when there was no reply
        is_transient = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
        raise (TransientError if is_transient else EngineError)(f"MLflow could not {purpose}: {error}") from None
