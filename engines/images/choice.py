"""Which environment a recipe gets, and the settings that have a use there."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.image import Image
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.images.container import ensure_image
from reprise.engines.images.containerfile import PYTHON, image_platform
from reprise.engines.images.registry import pinned_reference
from reprise.engines.images.sources import mirror_for
from reprise.engines.images.spec import EnvironmentSpec, spec_of
from reprise.engines.images.virtualenv import ensure_environment
from reprise.engines.system.processes import last_error, last_line, run_to_end

# JOINED: An interpreter of this machine that has the engines already, as in a vendor's container.
_SECONDS = 600
_LIST_RELEASES = """
import importlib.metadata, hashlib
releases = sorted(f"{each.name}=={each.version}" for each in importlib.metadata.distributions())
print(*releases, hashlib.sha256(str(releases).encode()).hexdigest(), sep="\\n")
"""


def check_interpreter(python: Path, spec: EnvironmentSpec, log: Path) -> Environment:
    """Its digest is of what it has installed, so that an upgrade there is seen."""
    # Without PYTHONPATH, as the pool starts it.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for program in (f"import {', '.join(spec.imports)}", _LIST_RELEASES):
        if run_to_end([str(python), "-c", program], log, environment, _SECONDS):
            raise InputError(
                f"`image.python` is {python}, which cannot import the engines: {last_error(log)}. Name another, "
                "or remove the key to have an environment built.",
                log,
            )
    return Environment(digest=digest_of([str(python), last_line(log)])[:16], python=python, built=False)


# JOINED: Which environment a recipe gets, and the settings that have a use there.
_FOR_A_VIRTUALENV = ("packages", "patches", "indexes", "mirrors")
_FOR_AN_IMAGE = (*_FOR_A_VIRTUALENV, "system_packages", "base", "platform", "tool")
_FOR_A_PUSH = ("repository", "insecure_registry")


def require_buildable(recipe: Recipe) -> None:
    """Raises InputError for an `image` section that cannot work with the pool. It takes no time."""
    image, kind = recipe.image, recipe.pool.kind
    if image.python and not Path(image.python).is_absolute():
        raise InputError(f"`image.python` is {image.python}. Give its whole path on the nodes, starting with /.")
    if kind == "existing":
        _require_only(image, ["python"], "the nodes of an existing pool have their environment already")
    elif kind == "local" and image.python:
        _require_only(image, ["python"], "`image.python` is used as it is")
        if not (Path(image.python).is_file() and os.access(image.python, os.X_OK)):
            raise InputError(f"`image.python` is {image.python}, which is no program on this machine. Check the path.")
    elif kind == "local":
        _require_only(image, _FOR_A_VIRTUALENV, "the local pool runs a virtual environment and no image")
    elif image.prebuilt:
        _require_only(image, ["prebuilt", "python", "insecure_registry"], "`image.prebuilt` is used as it is")
    elif image.repository:
        _require_only(image, [*_FOR_AN_IMAGE, *_FOR_A_PUSH], f"the image's interpreter is {PYTHON}")
        image_platform(image)
    else:
        raise InputError(
            f"A `{kind}` pool starts containers. Set `image.repository` to where their image is to be pushed, "
            "or `image.prebuilt` to one that is there."
        )
    _require_useful_mirrors(spec_of(recipe), image)


def spec_to_build(recipe: Recipe) -> EnvironmentSpec:
    """For `reprise image`, which makes an image whatever the pool is. `image.python` is then the pool's matter."""
    image = recipe.image
    if image.prebuilt:
        raise InputError("`image.prebuilt` names an image, so there is none to build. Add image.prebuilt=null.")
    if image.insecure_registry and not image.repository:
        raise InputError("`image.insecure_registry` would have no effect without `image.repository`. Set that too.")
    spec = spec_of(recipe)
    _require_useful_mirrors(spec, image)
    return spec


def provide_environment(recipe: Recipe, images: Path, log: Path, log_info: Callable[[str], None]) -> Environment:
    """Builds it if need be, in the workspace's folder `images` or in the registry."""
    require_buildable(recipe)
    image, kind = recipe.image, recipe.pool.kind
    spec, python = spec_of(recipe), Path(image.python or PYTHON)
    if kind == "existing":
        return Environment(digest=spec.digest, python=python, built=False)
    if kind == "local" and image.python:
        return check_interpreter(python, spec, log)
    if kind == "local":
        return ensure_environment(spec, images, log, log_info, image)
    if image.prebuilt:
        pinned = pinned_reference(image.prebuilt, image.insecure_registry)
        return Environment(digest=digest_of(pinned)[:16], python=python, built=False, image=pinned)
    return ensure_image(spec, images, log, log_info, image)


def _require_only(image: Image, keys: Collection[str], reason: str) -> None:
    for key in image.model_dump(exclude_defaults=True):
        if key not in keys:
            is_for_a_build = key not in ("python", "prebuilt")
            advice = ", or give it to `reprise image build` alone" * is_for_a_build
            raise InputError(f"`image.{key}` would have no effect, because {reason}. Remove it{advice}.")


def _require_useful_mirrors(spec: EnvironmentSpec, image: Image) -> None:
    """One of a URL may be for apt or a submodule, which only the build can tell."""
    for mirror in image.mirrors:
        if ("://" in mirror.of) != ("://" in mirror.at):
            raise InputError(
                f"`image.mirrors` puts {mirror.at} in place of {mirror.of}. Give two URLs, or two names of images."
            )
        if "://" not in mirror.of and mirror_for(spec.container.base, image.mirrors) != mirror:
            raise InputError(
                f"`image.mirrors` has a mirror of {mirror.of}, but the base image is {spec.container.base}. "
                "Give the start of that, or a URL with its https://."
            )
