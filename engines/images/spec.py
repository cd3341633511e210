"""What an engine environment holds. Its digest names every build of it."""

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
from reprise.artifacts.recipe.image import Image
from reprise.artifacts.recipe.pool import Pool
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.section import Section
from reprise.engines.accelerators import find_accelerator
from reprise.engines.images.patches import Diff

_PIN = re.compile(r"([\w.-]+)(?:\[.*\])?==([^\s;]+)")


class Step(Section):
    """What no index has: commands for bash, run in a folder of their own with `uv` and `python` on PATH.

    The folder has the source, and pins.txt and excluded.txt for uv.
    """

    name: str
    run: tuple[str, ...] = ()
    wheels: tuple[str, ...] = ()
    """Distributions that the site brings as wheels. `name` says of which source."""
    git: str | None = None
    revision: str | None = None
    download: str | None = None
    """`{platform}` stands for the processor, such as aarch64."""
    installs: tuple[str, ...] = ()
    """As NAME==VERSION."""
    only: Literal["image", "virtualenv"] | None = None

    @model_validator(mode="after")
    def _is_pinned(self) -> "Step":
        if bool(self.git) != bool(self.revision):
            raise ValueError("`git` and `revision` go together")
        return self


class Container(Section):
    base: str
    system_packages: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    """The user's system packages."""


class EnvironmentSpec(Section):
    pythons: tuple[str, ...]
    torch: str
    torch_build: str | None = None
    """The name of the wanted build among PyTorch's own. None is the default index's."""
    in_base: tuple[str, ...] = ()
    """What the base image has already. The image then adds to the base's own Python."""
    resolved: tuple[str, ...] = ()
    """Installed with torch, and with their dependencies."""
    pinned: tuple[str, ...] = ()
    """Installed without their declared dependencies, so the list is complete in itself."""
    excluded: tuple[str, ...] = ()
    """Never installed as a dependency."""
    steps: tuple[Step, ...] = ()
    scripts: tuple[str, ...] = ()
    """The vendor's, sourced before the engines are built or run."""
    script_arguments: dict[str, tuple[str, ...]] = {}
    build_variables: dict[str, str] = {}
    """For the steps and the import check, which have no device. Bash expands them."""
    imports: tuple[str, ...]
    """Modules that a finished build must be able to import."""
    known_good: tuple[str, ...] = ()
    """The distributions whose releases a finished build and the doctor check."""
    container: Container
    extra: tuple[str, ...]
    patches: tuple[Diff, ...] = ()

    @property
    def digest(self) -> str:
        """Of what both builds hold. An image's tag adds the rest."""
        contents = self.model_dump(mode="json", exclude={"container", "known_good"}, exclude_defaults=True)
        return digest_of(contents)[:16]

    @property
    def pins(self) -> tuple[str, ...]:
        """Every release that the spec fixes, and that a user's packages must live with."""
        built = [pin for step in self.steps for pin in step.installs]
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
    """On top of those of the files in its `extends`."""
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


def environment_spec(pool: Pool, image: Image, trainer: str = "megatron", generator: str = "sglang") -> EnvironmentSpec:
    """The known-good set of the pool's devices, with what the user adds."""
    model = find_accelerator(pool.accelerator).model(pool.device)
    if (trainer, generator) not in model.specs and generator != "sglang":
        raise InputError(f"No image has {generator} with {trainer} for these devices. Set rollout.backend=sglang.")
    spec = read_spec(model.specs.get((trainer, generator), model.spec))
    base = image.base or spec.container.base
    container = spec.container.model_copy(update={"base": base, "extra": image.system_packages})
    patches = tuple(map(Diff.read, image.patches))
    return spec.model_copy(update={"container": container, "extra": image.packages, "patches": patches})
