"""The publish stage: copies the export to the object store or to a team's MLflow, where other machines can get it."""

import time
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import RepriseError
from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.outputs import Exported, Published
from reprise.artifacts.store.object_store import ObjectStore, RemoteFolder
from reprise.artifacts.tracking.run_artifacts import SCHEME, RunArtifacts
from reprise.artifacts.tracking.server import mlflow_errors
from reprise.tasks.base.context import Context, Result
from reprise.tasks.base.stage import Stage


class Publish(Stage[Published]):
    name = "publish"
    output_type = Published
    reusable = False  # the store is asked what it has

    @classmethod
    def check_early(cls, context: Context) -> None:
        if uri := context.run.recipe.storage.uri:
            context.with_retries(cls.name, ObjectStore(uri).require_writable)

    @classmethod
    def run_in(cls, context: Context) -> None:
        storage = context.run.recipe.storage
        if storage.uri or storage.mlflow or (storage.mlflow is None and not context.mlflow.is_own):
            super().run_in(context)

    @property
    def _exported(self) -> Result[Exported]:
        return self.context.result("convert", Exported)

    def reads(self) -> dict[str, Any]:
        return {"uri": self.recipe.storage.uri, "export": self._exported.digest}

    def produce(self) -> Published:
        if uri := self.recipe.storage.uri:
            return self._copy_to(ObjectStore(uri), [each.folder for each in self.context.results.values()])
        if self.recipe.storage.mlflow:
            return self._copy_to_mlflow()
        try:
            return self.context.with_retries(self.title, self._copy_to_mlflow)
        except RepriseError as error:  # a gateway or a disk may not take files of this size
            self.log_warning(f"only those who share the workspace can load this model. Set `storage.uri`. {error}")
            return Published(uri=None, copied_bytes=0)

    def _copy_to_mlflow(self) -> Published:
        server = self.context.mlflow
        with mlflow_errors("find the run"):
            run = server.ensure_run(self.context.pipeline_run.identity, time.time())
        return self._copy_to(RunArtifacts(server, f"{SCHEME}{run}/export"), [self._exported.folder])

    def _copy_to(self, store: RemoteFolder, stages: list[Path]) -> Published:
        """Copies the export, and the manifests of these stage folders."""
        export, runs, copied = self._exported.folder, self.context.workspace.runs, 0
        place, files = export.relative_to(runs).as_posix(), Manifest.read(export / MANIFEST).files
        is_known = store.read(f"{place}/{MANIFEST}") == (export / MANIFEST).read_bytes()
        for name in files:
            size = (export / name).stat().st_size
            if not is_known or store.size_of(f"{place}/{name}") != size:
                store.put(export / name, f"{place}/{name}")
                copied += size
        # Last, as in the workspace: no manifest, no result.
        for folder in stages:
            store.put(folder / MANIFEST, (folder / MANIFEST).relative_to(runs).as_posix())
        return Published(uri=f"{store.uri}/{place}/{self._exported.output.folder}", copied_bytes=copied)

    def report(self, output: Published) -> None:
        if output.uri:
            self.log_info(output.uri)

    def did_no_work(self, output: Published) -> bool:
        return bool(output.uri) and not output.copied_bytes
