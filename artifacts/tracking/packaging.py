"""The files that MLflow keeps for a version: its serving settings, and an MLmodel that `mlflow.pyfunc` loads."""

import json
import platform
import tempfile
from contextlib import suppress
from pathlib import Path

import yaml
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec
from pydantic import TypeAdapter

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.serving import SERVING, ServingSettings, name_of
from reprise.artifacts.recipe.schema import Recipe, StoredRecipe
from reprise.artifacts.redaction import HIDDEN
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.registry import CHECKPOINT, DIGEST, PATH, RECIPE, RUN, SETTINGS, URI, Registry, Version

_MLMODEL, _FLAVOR = "MLmodel", "reprise"
_LOADER = "reprise.flows.pyfunc"  # every registered version has this name


def package(registry: Registry, version: Version, settings: ServingSettings, workspace: Workspace) -> None:
    """Replaces the version's files. They say where its weights are, so its tags must be current."""
    content, redacted = settings.content(), settings.redacted()
    tags = {name: version.tags[name] for name in (PATH, URI, RUN, DIGEST) if name in version.tags}
    tags[SETTINGS] = name_of(content)
    if redacted != content:
        write_text(_private_copy(Version(version.number, tags), workspace), json.dumps(content), private=True)
    params = [
        ParamSpec("max_tokens", "long", settings.max_new_tokens),
        ParamSpec("temperature", "double", 0.0),
        ParamSpec("top_p", "double", 1.0),
        ParamSpec("seed", "long", -1),
    ]
    model = Model(
        run_id=version.run_id, model_id=version.model_id, signature=ModelSignature(params=ParamSchema(params))
    )
    model.add_flavor("python_function", loader_module=_LOADER, python_version=platform.python_version())
    model.add_flavor(_FLAVOR, model=registry.name, version=version.number, tags=tags)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, _MLMODEL))
        write_text(Path(folder, SERVING), json.dumps(redacted, indent=2) + "\n")
        registry.upload(version, Path(folder))
    registry.tag(version, {SETTINGS: tags[SETTINGS]})


def unpack(folder: Path, workspace: Workspace) -> tuple[str, Version, ServingSettings]:
    """Reads the registered model's name, the version and its settings from a copy of the version's files."""
    own = yaml.safe_load((folder / _MLMODEL).read_bytes())["flavors"][_FLAVOR]
    version = Version(own["version"], own["tags"])
    return own["model"], version, _unredacted(folder / SERVING, version, workspace)


def settings_of(registry: Registry, version: Version, workspace: Workspace) -> ServingSettings:
    with tempfile.TemporaryDirectory() as scratch:
        if SETTINGS in version.tags:
            return _unredacted(registry.download(version, SERVING, Path(scratch)), version, workspace)
        return _from_its_run(registry, version, workspace, Path(scratch))


def _unredacted(file: Path, version: Version, workspace: Workspace) -> ServingSettings:
    """The settings with the secrets that were hidden from MLflow, since the model was trained with them."""
    for each in (file, _private_copy(version, workspace)):
        with suppress(FileNotFoundError):
            settings = ServingSettings.read(each)
            if name_of(json.loads(each.read_bytes())) == version.tags[SETTINGS]:
                return settings
    raise DamagedError(
        f"The serving settings of version {version.number} were altered, or have a secret that MLflow was not given. "
        f"Serve it from the workspace of run {version.tags.get(RUN)}, or retry that run."
    )


def _private_copy(version: Version, workspace: Workspace) -> Path:
    return workspace.runs / version.tags.get(RUN, "") / "recipes" / version.tags[SETTINGS]


def _from_its_run(registry: Registry, version: Version, workspace: Workspace, scratch: Path) -> ServingSettings:
    """For a version that was registered without settings."""
    if RECIPE not in version.tags or RUN not in version.tags:
        raise DamagedError(f"Version {version.number} was not registered by Reprise, so its prompt is unknown.")
    file, precision = workspace.runs / version.tags[RUN] / "recipes" / version.tags[RECIPE], None
    if not file.exists():
        file = registry.download_from_run(version, file.name, scratch)
    with suppress(OSError, LookupError, DamagedError):
        precision = Manifest.read(Path(version.tags[CHECKPOINT]).parents[1] / MANIFEST).output["precision"]
    advice = f"`reprise retry {version.tags[RUN]}` registers it again."
    try:
        recipe = TypeAdapter[Recipe](StoredRecipe).validate_python(yaml.safe_load(file.read_bytes()))
        settings = ServingSettings.of(recipe, precision)
    except (ValueError, yaml.YAMLError):
        raise DamagedError(f"The recipe of version {version.number}, {file.name}, is damaged. {advice}") from None
    if HIDDEN in settings.model_dump_json():
        raise DamagedError(f"The recipe of version {version.number} was stored without a secret that it has. {advice}")
    return settings
