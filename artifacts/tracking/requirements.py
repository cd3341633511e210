"""Tries on a team's MLflow all that the last stage of a run will ask of it, so that a refusal comes before training."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import urlsplit

from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from reprise.artifacts.errors import InputError
from reprise.artifacts.faults import retried
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.tracking.registry import Registry
from reprise.artifacts.tracking.server import LOG_IN, MlflowServer, mlflow_errors

T = TypeVar("T")
_DATABRICKS_HOSTS = (".databricks.com", ".azuredatabricks.net", ".databricks.azure.cn")
_TRIAL_RUN = "access-check"


def require_usable(server: MlflowServer, name: str | None) -> list[str]:
    """Raises InputError unless a version of the model `name` could be registered and promoted. Returns warnings."""
    address = urlsplit(server.uri)
    if server.uri.startswith("databricks") or (address.hostname or "").endswith(_DATABRICKS_HOSTS):
        raise InputError(
            "MLFLOW_TRACKING_URI names Databricks. Its workspace registry has no aliases, and Unity Catalog finds no "
            "version by a tag, and promotion needs both. Name an open-source MLflow 3 server, or unset the variable."
        )
    is_http = address.scheme in ("http", "https")
    if is_http and not server.is_own:
        _tried("be reached", lambda: _require_login(server.uri))
    experiment = _tried("open the experiment", lambda: server.experiment)
    if server.is_own:
        return []
    _tried("list the experiment's models", lambda: _require_logged_models(server, experiment))
    if name:
        _tried(f"take the model `{name}` (`promote.name`) into its registry", Registry(server, name).require_writable)
    location = _tried("store a run with a file", lambda: _store_a_file(server))
    if is_http and urlsplit(location).scheme in ("", "file"):
        return [
            "the experiment keeps its artifacts in a folder of this machine, so only those who share that folder can "
            "load its models. Start MLflow with --artifacts-destination, and use a new experiment"
        ]
    return []


def _tried(purpose: str, call: Callable[[], T]) -> T:
    """MLflow's client does not repeat a request that creates something."""
    return retried(mlflow_errors(purpose, InputError)(call))


def _require_login(uri: str) -> None:
    """The client takes a gateway's refusal in JSON, and its page for signing in, for a fault of the server's."""
    route = "/api/2.0/mlflow/experiments/search"
    reply = http_request(get_default_host_creds(uri), route, "GET", params={"max_results": 1})
    if reply.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        text = " ".join(without_secrets(reply.text).split())[:200].rstrip(".")
        raise InputError(f"MLflow refuses access: {f'HTTP {reply.status_code} {text}'.strip()}. {LOG_IN}")
    if reply.ok and "html" in reply.headers.get("content-type", ""):
        raise InputError(f"MLflow's address answers with a web page, as one for signing in does. {LOG_IN}")


def _store_a_file(server: MlflowServer) -> str:
    """Returns where the run's artifacts are."""
    run = server.ensure_run(_TRIAL_RUN, time.time())
    server.client.set_terminated(run)
    server.client.log_text(run, "Reprise writes this file to check its rights.\n", "check.txt")
    return server.client.get_run(run).info.artifact_uri


def _require_logged_models(server: MlflowServer, experiment: str) -> None:
    try:
        server.client.search_logged_models([experiment], max_results=1)
    except MlflowException as error:
        if error.error_code != "ENDPOINT_NOT_FOUND":
            raise
        raise InputError(
            "This MLflow server has no logged models, which came with MLflow 3, so it could not register the model. "
            "Upgrade it, or unset MLFLOW_TRACKING_URI to use a local server."
        ) from None
