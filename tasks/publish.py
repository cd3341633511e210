"""The publish stage: copies the export and the manifests to the object store, if `storage.uri` names one."""

from typing import Any

from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.outputs import Exported, Published
from reprise.artifacts.store.object_store import ObjectStore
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
        if context.run.recipe.storage.uri:
            super().run_in(context)

    @property
    def _exported(self) -> Result[Exported]:
        return self.context.result("convert", Exported)

    def reads(self) -> dict[str, Any]:
        return {"uri": self.recipe.storage.uri, "export": self._exported.digest}

    def produce(self) -> Published:
        store, runs, copied = ObjectStore(self.recipe.storage.uri or ""), self.context.workspace.runs, 0
        export = self._exported.folder
        place, files = export.relative_to(runs).as_posix(), Manifest.read(export / MANIFEST).files
        is_known = store.read(f"{place}/{MANIFEST}") == (export / MANIFEST).read_bytes()
        for name in files:
            size = (export / name).stat().st_size
            if not is_known or store.size_of(f"{place}/{name}") != size:
                store.put(export / name, f"{place}/{name}")
                copied += size
        # Last, as in the workspace: no manifest, no result.
        for result in self.context.results.values():
            store.put(result.folder / MANIFEST, (result.folder / MANIFEST).relative_to(runs).as_posix())
        return Published(uri=f"{store.uri}/{place}/{self._exported.output.folder}", copied_bytes=copied)

    def report(self, output: Published) -> None:
        self.log_info(output.uri)

    def did_no_work(self, output: Published) -> bool:
        return not output.copied_bytes
