"""Tries on a team's MLflow all that the last stage of a run will ask of it, so that a refusal comes before training."""

import time
from urllib.parse import urlsplit

from mlflow.exceptions import MlflowException

from reprise.artifacts.errors import InputError
from reprise.artifacts.tracking.registry import Registry
from reprise.artifacts.tracking.server import MlflowServer, mlflow_errors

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
    with mlflow_errors("open the experiment", InputError):
        experiment = server.experiment
    if server.is_own:
        return []
    with mlflow_errors("list the experiment's models", InputError):
        _require_logged_models(server, experiment)
    if name:
        with mlflow_errors(f"take the model `{name}` (`promote.name`) into its registry", InputError):
            Registry(server, name).require_writable()
    with mlflow_errors("store a run with a file", InputError):
        run = server.ensure_run(_TRIAL_RUN, time.time())
        server.client.set_terminated(run)
        server.client.log_text(run, "Reprise writes this file to check its rights.\n", "check.txt")
        location = server.client.get_run(run).info.artifact_uri
    if address.scheme in ("http", "https") and urlsplit(location).scheme in ("", "file"):
        return [
            "the experiment keeps its artifacts in a folder of this machine, so only those who share that folder can "
            "load its models. Start MLflow with --artifacts-destination, and use a new experiment"
        ]
    return []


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
