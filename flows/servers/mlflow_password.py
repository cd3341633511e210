"""The local MLflow's password, through two of MLflow's plug-in points: the server demands it, and clients give it.

MLflow imports this module in every program that uses it, so each function imports what it needs.
"""

import base64
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from reprise.flows.servers import PASSWORD_HEADER, PASSWORD_VARIABLE

_REFUSAL = (
    "This MLflow server belongs to a workspace of Reprise's, and wants the password in its services/mlflow-password, "
    "with any user name. Set REPRISE_HOME to that workspace, or set MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD."
)


def guarded_server() -> Any:
    """For `mlflow server --app-name`. MLflow's own `basic-auth` would add a database of users and permissions."""
    from mlflow.server.fastapi_app import app

    from reprise.engines.system.access import Guard, is_same

    password = os.environ[PASSWORD_VARIABLE]

    def admits(path: str, headers: Mapping[str, str]) -> bool:
        given = headers.get(PASSWORD_HEADER, ""), _basic_password(headers.get("authorization", ""))
        return path == "/health" or any(is_same(each, password) for each in given)

    return Guard(app, admits, 'Basic realm="MLflow"', _REFUSAL)


def _basic_password(authorization: str) -> str:
    with suppress(ValueError):
        return base64.b64decode(authorization.removeprefix("Basic ")).decode().partition(":")[2]
    return ""


class PasswordHeader:
    """A provider of request headers. It acts only while the tracking URI is the workspace's own, running server."""

    def in_context(self) -> bool:
        import mlflow

        return mlflow.get_tracking_uri().startswith(("http://127.0.0.1:", "http://localhost:"))

    def request_headers(self) -> dict[str, str]:
        import mlflow

        from reprise.artifacts.store.workspace import Workspace
        from reprise.flows.servers.local import MLFLOW, Services

        services = Services(Workspace(Workspace.named_root()))
        url = mlflow.get_tracking_uri().replace("localhost", "127.0.0.1").rstrip("/")
        return {PASSWORD_HEADER: services.password(MLFLOW)} if services.serves(MLFLOW, url) else {}
