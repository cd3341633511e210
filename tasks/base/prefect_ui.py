"""What a run shows on its page in Prefect: log lines, which the console gets too, and artifacts."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from uuid import UUID

from prefect import get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId

from reprise.artifacts.redaction import without_secrets


def log_info(stage: str, message: str, level: int = logging.INFO) -> None:
    message = without_secrets(message)
    get_run_logger().log(level, "%s: %s", stage, message)
    logger = logging.getLogger("reprise")
    if logger.handlers:
        logger.log(level, "%-9s %s%s", stage, "warning: " if level >= logging.WARNING else "", message)


def log_warning(stage: str, message: str) -> None:
    log_info(stage, message, logging.WARNING)


Artifacts = dict[str, tuple[str, Any, str | None]]
"""By its key, each artifact's type, data and description."""


class ArtifactPublisher:
    """The `show_` methods only note what is wanted. A background thread calls `send`."""

    def __init__(self, wake: Callable[[], object] = lambda: None) -> None:
        self._wake = wake
        self.wanted: Artifacts = {}
        self._sent: Artifacts = {}
        self._ids: dict[str | None, UUID] | None = None

    def show_markdown(self, key: str, text: str) -> None:
        self.wanted[key] = "markdown", without_secrets(text), None
        self._wake()

    def show_table(self, key: str, rows: Sequence[Mapping[str, Any]]) -> None:
        self.wanted[key] = "table", json.dumps(rows), None

    def show_progress(self, key: str, share: float, description: str) -> None:
        self.wanted[key] = "progress", round(100 * share, 1), description

    def link_to_mlflow(self, page: str | None) -> None:
        if page:
            self.wanted["mlflow"] = "link", f"[This run in MLflow, with its curves and its report](<{page}>)", None

    def send(self, client: SyncPrefectClient, flow_run: UUID) -> None:
        if self._ids is None:
            own = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[flow_run]))
            self._ids = {each.key: each.id for each in client.read_artifacts(artifact_filter=own)}
        for key, wanted in self.wanted.copy().items():
            if self._sent.get(key) != wanted:
                kind, data, description = wanted
                if key in self._ids:
                    client.update_artifact(self._ids[key], ArtifactUpdate(data=data, description=description))
                else:
                    new = ArtifactCreate(key=key, type=kind, data=data, description=description, flow_run_id=flow_run)
                    self._ids[key] = client.create_artifact(new).id
                self._sent[key] = wanted
