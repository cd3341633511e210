"""A folder among the artifacts of an MLflow run, which any machine that reaches the server can read."""

import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reprise.artifacts.errors import TransientError
from reprise.artifacts.tracking.server import TIMEOUT_VARIABLE, MlflowServer, mlflow_errors

SCHEME = "runs:/"
_TRANSFER_SECONDS = 1800


class RunArtifacts:
    """A `RemoteFolder`, named `runs:/RUN_ID/FOLDER`."""

    def __init__(self, server: MlflowServer, uri: str) -> None:
        self.uri = uri
        self._client = server.client
        self._run, _, self._folder = uri.removeprefix(SCHEME).partition("/")

    def size_of(self, name: str) -> int | None:
        path = f"{self._folder}/{name}"
        with mlflow_errors(f"list {self.uri}"):
            listed = self._client.list_artifacts(self._run, posixpath.dirname(path))
        return next((each.file_size for each in listed if each.path == path), None)

    def read(self, name: str) -> bytes | None:
        if self.size_of(name) is None:
            return None
        with tempfile.TemporaryDirectory() as scratch:
            self.get(name, file := Path(scratch, "file"))
            return file.read_bytes()

    def put(self, file: Path, name: str) -> None:
        """MLflow keeps the file's own name, so `name` must end with that."""
        with mlflow_errors(f"store {name}"), _long_timeout():
            self._client.log_artifact(self._run, str(file), posixpath.dirname(f"{self._folder}/{name}"))
        if self.size_of(name) != file.stat().st_size:
            raise TransientError(f"{self.uri}/{name} did not arrive whole.")

    def get(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch, mlflow_errors(f"give {name}"), _long_timeout():
            Path(self._client.download_artifacts(self._run, f"{self._folder}/{name}", scratch)).replace(file)


@contextmanager
def _long_timeout() -> Iterator[None]:
    """The server is silent while it copies gigabytes to or from its own store. A call takes no timeout of its own."""
    usual, os.environ[TIMEOUT_VARIABLE] = os.environ[TIMEOUT_VARIABLE], str(_TRANSFER_SECONDS)
    try:
        yield
    finally:
        os.environ[TIMEOUT_VARIABLE] = usual
