"""Finds the weights of a registered version, in the workspace or in the object store, and proves them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from reprise.artifacts.documents import DamagedError
from reprise.artifacts.locks import is_locked, locked
from reprise.artifacts.manifests import MANIFEST, Manifest, verified_manifest
from reprise.artifacts.object_store import ObjectStore
from reprise.artifacts.registry import PATH, RUN, URI, Version
from reprise.artifacts.workspace import Workspace


def weights_of(version: Version, workspace: Workspace) -> Path:
    """The model's folder. Raises DamagedError if it is not to be had as it was registered."""
    if PATH not in version.tags or not version.digest:
        raise DamagedError(f"Version {version.number} was not registered by Reprise, so its weights are unknown.")
    export = Path(version.tags[PATH])
    fetched = fetched_folder(version, workspace) / export.name
    for folder in (export, fetched):
        if _is_whole(folder, version, workspace):
            if folder is fetched:
                fetched.parent.touch()  # `gc` goes by its last use
            return folder
    if uri := version.tags.get(URI):
        _fetch(ObjectStore(uri.rpartition("/")[0]), fetched.parent, version)
        if _is_whole(fetched, version, workspace):
            return fetched
    places = " and in ".join(filter(None, [str(export), uri]))
    raise DamagedError(f"The weights of version {version.number} are missing or were altered, in {places}.")


@contextmanager
def weights_in_use(version: Version, workspace: Workspace) -> Iterator[Path]:
    """As `weights_of`, and `gc` leaves them meanwhile."""
    with ExitStack() as held:
        with locked(workspace.registry_lock):  # which `gc` holds from its look at the locks to its last removal
            for holder in filter(None, [version.tags.get(RUN), fetched_folder(version, workspace).name]):
                held.enter_context(locked(_lock_of(holder, workspace), shared=True))
        yield weights_of(version, workspace)


def is_in_use(folder: Path, workspace: Workspace) -> bool:
    """Of a run's folder, or one of `fetched/`."""
    return is_locked(_lock_of(folder.name, workspace))


def _lock_of(holder: str, workspace: Workspace) -> Path:
    return workspace.root / "served" / f"{Path(holder).name}.lock"


def fetched_folder(version: Version, workspace: Workspace) -> Path:
    return workspace.fetched / (version.digest or version.number)[:16]


def _is_whole(model: Path, version: Version, workspace: Workspace) -> bool:
    with suppress(DamagedError):
        manifest = verified_manifest(model.parent, workspace.digests)
        return manifest is not None and manifest.digest == version.digest
    return False


def _fetch(store: ObjectStore, folder: Path, version: Version) -> None:
    if store.size_of(MANIFEST) is None:
        return
    store.get(MANIFEST, folder / MANIFEST)
    # The digest covers the files' names too, so they are those that the convert stage wrote.
    if (manifest := Manifest.read(folder / MANIFEST)).digest == version.digest:
        for name in manifest.files:
            if store.size_of(name) is not None:
                store.get(name, folder / name)
