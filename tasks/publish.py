"""The publish stage: copies the export and the manifests to the object store."""

from functools import partial
from typing import Any

from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.outputs import Exported, Published
from reprise.artifacts.store.object_store import ObjectStore
from reprise.tasks.base.context import Context, Result
from reprise.tasks.base.log import log_warning
from reprise.tasks.base.retry import with_retries
from reprise.tasks.base.stage import Stage


class Publish(Stage[Published]):
    name = "publish"
    output_type = Published
    reusable = False  # the store is asked what it has
    follows = ("evaluate",)

    def __init__(self, context: Context, exported: Result[Exported]) -> None:
        super().__init__(context)
        self._exported = exported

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


def require_storage(context: Context) -> None:
    """Before any device is taken."""
    recipe = context.run.recipe
    if recipe.storage.uri:
        with_retries(
            ObjectStore(recipe.storage.uri).require_writable,
            recipe.recovery.retries,
            partial(log_warning, Publish.name),
        )
