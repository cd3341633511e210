"""Models in the MLflow registry. A version refers to its weights in the workspace, and does not copy them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

CHAMPION = "champion"
_DIGEST = "reprise.digest"
_SAMPLES = "reprise.samples."


@dataclass(frozen=True)
class Version:
    number: str
    samples: dict[str, Path]
    """Its answers to each evaluation set, by the digest of the set's conditions."""


class Registry:
    def __init__(self, client: MlflowClient, name: str) -> None:
        self._client = client
        self._name = name

    def register(self, folder: Path, digest: str, samples: Mapping[str, Path], run_id: str) -> str:
        """The version that holds these weights. It is new unless an earlier attempt made it."""
        try:
            self._client.create_registered_model(self._name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        known = self._client.search_model_versions(f"name = '{self._name}' and tags.`{_DIGEST}` = '{digest}'")
        if known:
            number = str(known[0].version)
        else:
            mlflow.set_tracking_uri(self._client.tracking_uri)  # external models have only a global call
            experiment = self._client.get_run(run_id).info.experiment_id
            model = mlflow.create_external_model("policy", source_run_id=run_id, experiment_id=experiment)
            version = self._client.create_model_version(
                self._name, model.model_uri, run_id, {_DIGEST: digest}, model_id=model.model_id
            )
            number = str(version.version)
        tags = {"reprise.path": folder} | {_SAMPLES + conditions: path for conditions, path in samples.items()}
        for name, value in tags.items():
            self._client.set_model_version_tag(self._name, number, name, str(value))
        return number

    def champion(self) -> Version | None:
        number = self._client.get_registered_model(self._name).aliases.get(CHAMPION)
        if number is None:
            return None
        tags = self._client.get_model_version(self._name, number).tags
        samples = {name.removeprefix(_SAMPLES): Path(path) for name, path in tags.items() if name.startswith(_SAMPLES)}
        return Version(str(number), samples)

    def crown(self, number: str) -> None:
        self._client.set_registered_model_alias(self._name, CHAMPION, number)
