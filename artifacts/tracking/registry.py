"""The MLflow model registry: versions, the champion, rollbacks, and finding a version's weights.

A version only refers to its weights, which are in the workspace, in the object store or among its run's artifacts.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.files.locks import is_locked, locked
from reprise.artifacts.formats.manifests import MANIFEST, Manifest, verified_manifest
from reprise.artifacts.store.object_store import ObjectStore, RemoteFolder
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.journal import legal_name
from reprise.artifacts.tracking.run_artifacts import SCHEME, RunArtifacts
from reprise.artifacts.tracking.server import MlflowServer, ignoring

CHAMPION, PREVIOUS = "champion", "previous"
PATH, URI, RUN = "reprise.path", "reprise.uri", "reprise.run"
DIGEST, CHECKPOINT = "reprise.digest", "reprise.checkpoint"
RECIPE, SETTINGS, SOURCES = "reprise.recipe", "reprise.serving", "reprise.sources"
_SAMPLES, _BASE_SAMPLES = "reprise.samples.", "reprise.base_samples."
_REFERENCE = "reference-"
_ROLLED_BACK, _CHECKED = "reprise.rolled_back", "reprise.checked"


@dataclass(frozen=True)
class Version:
    number: str
    tags: Mapping[str, str]
    run_id: str | None = None
    """MLflow's id of the run that made it."""
    model_id: str = ""
    """MLflow's id of the logged model that has its files."""

    @classmethod
    def of(cls, found: ModelVersion) -> "Version":
        return cls(str(found.version), found.tags, found.run_id, (found.source or "").removeprefix("models:/"))

    @property
    def samples(self) -> dict[str, Path]:
        """The files with its responses to each evaluation set, by the set's fingerprint."""
        return _paths_under(_SAMPLES, self.tags)

    @property
    def digest(self) -> str | None:
        return self.tags.get(DIGEST)

    @property
    def was_rolled_back(self) -> bool:
        return self.tags.get(_ROLLED_BACK) == "true"


class Registry:
    def __init__(self, server: MlflowServer, name: str) -> None:
        self.server = server
        self._client = server.client
        self.name = name

    def require_writable(self) -> None:
        """Leaves the registered model there, with no new version."""
        self._create()
        self._client.set_registered_model_tag(self.name, _CHECKED, "true")
        self._versions_with(digest="none")

    def _create(self) -> None:
        """It looks first, since a user may have the right to edit a model and not to create one."""
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            self._client.get_registered_model(self.name)
            return
        with ignoring("RESOURCE_ALREADY_EXISTS"):
            self._client.create_registered_model(self.name)

    def _versions_with(self, digest: str) -> list[ModelVersion]:
        return self._client.search_model_versions(f"name = '{self.name}' and tags.`{DIGEST}` = '{digest}'")

    def register(self, digest: str, run_id: str) -> Version:
        """The version that holds these weights. It is new unless an earlier attempt made it."""
        self._create()
        for known in self._versions_with(digest):
            return Version.of(known)
        mlflow.set_tracking_uri(self._client.tracking_uri)  # external models have only a global call
        model = mlflow.create_external_model("policy", source_run_id=run_id, experiment_id=self.server.experiment)
        tags = {DIGEST: digest}
        made = self._client.create_model_version(self.name, model.model_uri, run_id, tags, model_id=model.model_id)
        return Version(str(made.version), tags, run_id, model.model_id)

    def tag(self, version: Version, tags: Mapping[str, Any]) -> None:
        for name, value in tags.items():
            if version.tags.get(legal_name(name)) != str(value):
                self._client.set_model_version_tag(self.name, version.number, legal_name(name), str(value))

    def note_samples(self, version: Version, samples: Mapping[str, Path]) -> None:
        self.tag(version, {_SAMPLES + fingerprint: path for fingerprint, path in samples.items()})

    def base_samples(self, base: str) -> dict[str, Path]:
        """Like `Version.samples`, for the base model of this name."""
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            return _paths_under(_prefix_of(base), self._client.get_registered_model(self.name).tags)
        return {}

    def note_base_samples(self, base: str, samples: Mapping[str, Path]) -> None:
        for fingerprint, path in samples.items():
            self._client.set_registered_model_tag(self.name, _prefix_of(base) + fingerprint, str(path))

    def version(self, number: str) -> Version | None:
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            return Version.of(self._client.get_model_version(self.name, number))
        return None

    def numbers(self) -> list[int]:
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            self._client.get_registered_model(self.name)  # first, since a filter cannot take every name
            return sorted(int(each.version) for each in self._client.search_model_versions(f"name = '{self.name}'"))
        return []

    def upload(self, version: Version, folder: Path) -> None:
        self._client.log_model_artifacts(version.model_id, str(folder))

    def download(self, version: Version, name: str, folder: Path) -> Path:
        uri = f"{self._client.get_logged_model(version.model_id).artifact_location}/{name}"
        return Path(download_artifacts(uri, dst_path=str(folder), tracking_uri=self._client.tracking_uri))

    def download_from_run(self, version: Version, name: str, folder: Path) -> Path:
        return Path(self._client.download_artifacts(version.run_id or "", name, str(folder)))

    def aliased(self, alias: str) -> Version | None:
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            if number := self._client.get_registered_model(self.name).aliases.get(alias):
                return self.version(str(number))
        return None

    def set_champion(self, version: Version) -> None:
        champion = self.aliased(CHAMPION)
        if champion and champion.number != version.number:  # first, so that it is never without an alias
            self._client.set_registered_model_alias(self.name, PREVIOUS, champion.number)
        self._client.set_registered_model_alias(self.name, CHAMPION, version.number)

    def reference(self, guard: str) -> Version | None:
        """The first champion that the guard set has had, unless a rollback has gone past it."""
        version = self.aliased(_REFERENCE + guard)
        if version and version.was_rolled_back and (champion := self.aliased(CHAMPION)):
            return version if int(version.number) < int(champion.number) else None
        return version

    def fix_references(self, guards: Iterable[str], version: Version) -> None:
        """Makes this version the reference of each guard set that has none."""
        for guard in guards:
            if not self.reference(guard):
                self._client.set_registered_model_alias(self.name, _REFERENCE + guard, version.number)

    def roll_back(self, champion: Version | None, to: Version) -> None:
        """All later versions go with the champion, since a retry of any of their runs could beat `to`."""
        later = [self.version(str(number)) for number in self.numbers() if number > int(to.number)]
        for version in filter(None, [champion, *later]):
            self.tag(version, {_ROLLED_BACK: "true"})
        if to.was_rolled_back:
            self.tag(to, {_ROLLED_BACK: "false"})
        self.set_champion(to)


def aliased_versions(server: MlflowServer) -> Iterator[tuple[str, Version]]:
    """Every version that has an alias, in any registered model, with its NAME@ALIAS."""
    for model in _models(server):
        for alias, number in model.aliases.items():
            if version := Registry(server, model.name).version(str(number)):
                yield f"{model.name}@{alias}", version


def model_names(server: MlflowServer) -> list[str]:
    """Of those that have a version."""
    return [model.name for model in _models(server) if model.latest_versions]


def _prefix_of(base: str) -> str:
    return f"{_BASE_SAMPLES}{digest_of(base)[:12]}."


def _paths_under(prefix: str, tags: Mapping[str, str]) -> dict[str, Path]:
    return {key.removeprefix(prefix): Path(path) for key, path in tags.items() if key.startswith(prefix)}


def _models(server: MlflowServer) -> Iterator[RegisteredModel]:
    token = None
    while True:
        page = server.client.search_registered_models(page_token=token)
        yield from page
        if not (token := page.token):
            return


def weights_of(version: Version, workspace: Workspace) -> Path:
    """The model's folder, fetched if need be and checked against its digest. Raises DamagedError otherwise."""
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
        _fetch(_remote_folder(uri.rpartition("/")[0]), fetched.parent, version)
        if _is_whole(fetched, version, workspace):
            return fetched
    places = " and in ".join(filter(None, [str(export), uri]))
    raise DamagedError(f"The weights of version {version.number} are missing or were altered, in {places}.")


def _remote_folder(uri: str) -> RemoteFolder:
    return RunArtifacts(MlflowServer(mlflow.get_tracking_uri()), uri) if uri.startswith(SCHEME) else ObjectStore(uri)


@contextmanager
def weights_in_use(version: Version, workspace: Workspace) -> Iterator[Path]:
    """Like `weights_of`, and keeps `reprise gc` from removing them meanwhile."""
    with ExitStack() as held:
        with locked(workspace.registry_lock):  # which `gc` holds from its look at the locks to its last removal
            for holder in filter(None, [version.tags.get(RUN), fetched_folder(version, workspace).name]):
                held.enter_context(locked(_lock_of(holder, workspace), shared=True))
        yield weights_of(version, workspace)


def is_in_use(folder: Path, workspace: Workspace) -> bool:
    """Whether weights in a run's folder, or in a folder of `fetched/`, are being served."""
    return is_locked(_lock_of(folder.name, workspace))


def _lock_of(holder: str, workspace: Workspace) -> Path:
    return workspace.root / "served" / f"{Path(holder).name}.lock"


def fetched_folder(version: Version, workspace: Workspace) -> Path:
    return workspace.fetched / (version.digest or version.number)[:16]


def _is_whole(model: Path, version: Version, workspace: Workspace) -> bool:
    with suppress(DamagedError, PermissionError):  # the latter in another user's workspace
        manifest = verified_manifest(model.parent, workspace.digests)
        return manifest is not None and manifest.digest == version.digest
    return False


def _fetch(store: RemoteFolder, folder: Path, version: Version) -> None:
    if store.read(MANIFEST) is None:
        return
    store.get(MANIFEST, folder / MANIFEST)
    # The digest covers the files' names too, so they are those that the convert stage wrote.
    if (manifest := Manifest.read(folder / MANIFEST)).digest == version.digest:
        for name in manifest.files:
            if store.size_of(name) is not None:
                store.get(name, folder / name)
