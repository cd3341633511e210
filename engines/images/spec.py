"""Environment specs: the pinned packages, build steps and patches of the environment that the engines run in.

A spec is a YAML file in specs/, plus what the recipe's `image` section adds. Its digest names every build of it.
"""

import re
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import ValidationError, model_validator

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import read_text
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.documents import FORMAT, require_known_format
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.base import Section
from reprise.artifacts.recipe.sections.image import Image, Patch
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.artifacts.recipe.sections.train import Train
from reprise.engines.accelerators import find_accelerator

_DEFAULT_TRAINER, _DEFAULT_GENERATOR = Train().backend, Rollout().backend
_PIN = re.compile(r"([\w.-]+)(?:\[.*\])?==([^\s;]+)")
# git quotes a name that has unusual letters, and diff puts a time after a tab.
_DIFF_HEADERS = re.compile(r'^--- "?([^\t\r\n"]+).*\n\+\+\+ "?([^\t\r\n"]+).*\n@@ ', re.MULTILINE)
_NO_FILE = "/dev/null"


class Step(Section):
    """A build step for a package that no index has.

    Its bash commands run with `uv` and `python` on PATH, in a folder that has the source, pins.txt and excluded.txt.
    """

    name: str
    run: tuple[str, ...] = ()
    wheels: tuple[str, ...] = ()
    """Packages that the user must supply as wheels. `name` says which source to build them from."""
    git: str | None = None
    revision: str | None = None
    download: str | None = None
    """`{platform}` stands for the processor, such as aarch64."""
    installs: tuple[str, ...] = ()
    """What the step installs, as NAME==VERSION."""
    only: Literal["image", "virtualenv"] | None = None

    @model_validator(mode="after")
    def _is_pinned(self) -> "Step":
        if bool(self.git) != bool(self.revision):
            raise ValueError("`git` and `revision` go together")
        return self


class Tool(Section):
    """Something that the machine must have. A build checks it before it downloads any package."""

    name: str
    check: str
    """A bash command that fails without it. The environment's `python` is on PATH."""
    fix: str


class Container(Section):
    base: str
    system_packages: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    """The user's system packages."""


class Diff(Section):
    """One of `image.patches`, read and checked. It holds the content, so moving the file rebuilds nothing."""

    package: str
    text: str
    strip: int
    """The `-p` of `patch`: how many folders its paths have up to and including the package's."""

    @classmethod
    def read(cls, patch: Patch) -> "Diff":
        try:
            # Not read_text, which would change the line ends that have to match.
            text = Path(patch.file).read_bytes().decode()
        except OSError as error:
            raise InputError(f"Cannot read the patch {patch.file}: {error.strerror}. Check the path.") from None
        except UnicodeDecodeError:
            raise InputError(f"The patch {patch.file} is not UTF-8 text. Write it with `git diff --output`.") from None
        paths = [path.split("/") for pair in _DIFF_HEADERS.findall(text) for path in pair if path != _NO_FILE]
        if not paths:
            raise InputError(f"The patch {patch.file} changes no file. Write it with `git diff` or `diff -u`.")
        strip = next((path.index(patch.package) + 1 for path in paths if patch.package in path), 1)
        for path in paths:
            if path[strip - 1 : strip] != [patch.package] or ".." in path[strip:]:
                raise InputError(
                    f"The patch {patch.file} changes {'/'.join(path)}, which is not in the package `{patch.package}`. "
                    "Leave that file out, or name the right package."
                )
        # Editors drop the last line end, without which `patch` takes the last line for a broken one.
        return cls(package=patch.package, text=text.removesuffix("\n") + "\n", strip=strip)


class EnvironmentSpec(Section):
    """Everything that a build installs. The keys of a spec file are these fields, with `extends` and `lock`."""

    pythons: tuple[str, ...]
    torch: str
    torch_build: str | None = None
    """Which build to take from PyTorch's own index, such as `cpu`. None takes the default index's."""
    in_base: tuple[str, ...] = ()
    """What the base image has already. The image then adds to the base's own Python."""
    resolved: tuple[str, ...] = ()
    """Installed with torch, and with their dependencies."""
    pinned: tuple[str, ...] = ()
    """Installed without their declared dependencies, so the list is complete in itself."""
    excluded: tuple[str, ...] = ()
    """Never installed as a dependency."""
    tools: tuple[Tool, ...] = ()
    steps: tuple[Step, ...] = ()
    compiled: tuple[Step, ...] = ()
    """Steps that take long. They run only once `imports` can be imported."""
    scripts: tuple[str, ...] = ()
    """The vendor's setup scripts, sourced before the engines are built or run."""
    script_arguments: dict[str, tuple[str, ...]] = {}
    build_variables: dict[str, str] = {}
    """Environment variables for the steps and the import check, which run without a device. Bash expands them."""
    imports: tuple[str, ...]
    """Modules that a finished build must be able to import."""
    known_good: tuple[str, ...] = ()
    """The distributions whose releases a finished build and the doctor check."""
    container: Container
    extra: tuple[str, ...]
    """The user's `image.packages`. Giving it a default would change every digest, which leaves defaults out."""
    patches: tuple[Diff, ...] = ()

    @property
    def digest(self) -> str:
        """A digest of what a virtual environment and an image both hold. An image's tag covers the rest."""
        contents = self.model_dump(mode="json", exclude={"container", "known_good", "tools"}, exclude_defaults=True)
        return digest_of(contents)[:16]

    @property
    def pins(self) -> tuple[str, ...]:
        """Every version that the spec fixes. They are constraints on the user's packages."""
        built = [pin for step in (*self.steps, *self.compiled) for pin in step.installs]
        fixed = [re.sub(r"\[.*?\]", "", each) for each in (self.torch, *self.in_base, *self.resolved, *built)]
        return (*filter(_PIN.match, fixed), *self.pinned)

    @property
    def versions(self) -> dict[str, str]:
        """The known-good release of each distribution that matters, by its name."""
        releases = {pin[1]: pin[2] for pin in map(_PIN.match, self.pins) if pin}
        return {name: releases[name] for name in self.known_good if name in releases}


def read_spec(file: Path) -> EnvironmentSpec:
    try:
        settings = _settings_in(file)
        if lock := settings.pop("lock", None):
            own = settings.get("pinned", ())
            replaced = tuple(f"{pin.partition('==')[0]}==" for pin in own)
            settings["pinned"] = [*own, *(pin for pin in read_text(lock).splitlines() if not pin.startswith(replaced))]
        spec = EnvironmentSpec.model_validate({"extra": (), **settings})
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InputError(f"{file} is not an environment spec. Correct these keys: {problems}.") from None
    except (yaml.YAMLError, AttributeError, TypeError):
        raise InputError(f"{file} is not an environment spec. It must be YAML with keys, such as `torch`.") from None
    if unpinned := [name for name in spec.known_good if name not in spec.versions]:
        raise InputError(f"{file} has {unpinned[0]} in `known_good`, but no release of it. Pin it with ==.")
    return spec


def _settings_in(file: Path, extending: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's settings, merged over those of the files in its `extends`."""
    if file.resolve() in extending:
        raise InputError(f"{file} extends itself. Remove it from `extends` in {extending[-1]}.")
    own = yaml.safe_load(read_text(file))
    require_known_format(own.pop("format", FORMAT), file)
    if own.get("lock"):
        own["lock"] = file.parent / own["lock"]
    names = own.pop("extends", [])
    names = [names] if isinstance(names, str) else names
    return reduce(_extended, [*(_settings_in(file.parent / name, (*extending, file.resolve())) for name in names), own])


def _extended(earlier: Any, later: Any) -> Any:
    """Mappings merge and lists grow. A step takes the place of one that brings the same wheels."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _extended(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list):
        brought = [each["wheels"] for each in later if isinstance(each, dict) and "wheels" in each]
        return [each for each in earlier if not (isinstance(each, dict) and each.get("wheels") in brought)] + later
    return later


def spec_of(recipe: Recipe) -> EnvironmentSpec:
    return environment_spec(recipe.pool, recipe.image, recipe.train.backend, recipe.rollout.backend)


def environment_spec(
    pool: Pool, image: Image, trainer: str = _DEFAULT_TRAINER, generator: str = _DEFAULT_GENERATOR
) -> EnvironmentSpec:
    """The spec of the pool's device model for these engines, with what the user adds."""
    model = find_accelerator(pool.accelerator).model(pool.device)
    spec = read_spec(model.spec_for(trainer, generator))
    base = image.base or spec.container.base
    container = spec.container.model_copy(update={"base": base, "extra": image.system_packages})
    patches = tuple(map(Diff.read, image.patches))
    return spec.model_copy(update={"container": container, "extra": image.packages, "patches": patches})


def patch_name(index: int) -> str:
    """Where a build finds the patch with this index in `image.patches`."""
    return f"patches/{index}.patch"


def write_patches(patches: tuple[Diff, ...], folder: Path) -> None:
    for index, patch in enumerate(patches):
        file = folder / patch_name(index)
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(patch.text.encode())
