"""MLflow for a command that needs no Prefect."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from reprise.artifacts.files.locks import locked
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.servers.local import MLFLOW, Services

if TYPE_CHECKING:
    from reprise.artifacts.tracking.server import MlflowServer


@contextmanager
def registry_held(workspace: Workspace, purpose: str) -> Iterator["MlflowServer"]:
    """No run of the workspace promotes meanwhile."""
    services = Services(workspace)
    with services.running([MLFLOW]), locked(workspace.registry_lock):
        os.environ.update(services.mlflow_variables())
        from reprise.artifacts.tracking.server import MlflowServer, mlflow_errors

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        with mlflow_errors(purpose):
            yield MlflowServer(services.api_url(MLFLOW))
