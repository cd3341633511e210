"""Where a build downloads from: the recipe's mirrors and indexes, and the user's own settings of pip and uv."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.image import Image, Mirror
from reprise.engines.images.spec import EnvironmentSpec

OWN_SOURCES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_FIND_LINKS", "UV_TORCH_BACKEND")
"""The variables by which a user chooses where packages come from."""


def uv_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Adds pip's variables under uv's names, since uv does not read them. If both are set, uv's own win."""
    translated = {}
    if environment.get("PIP_INDEX_URL") and "UV_INDEX_URL" not in environment:
        translated["UV_DEFAULT_INDEX"] = environment["PIP_INDEX_URL"]
    if environment.get("PIP_EXTRA_INDEX_URL") and "UV_EXTRA_INDEX_URL" not in environment:
        translated["UV_INDEX"] = environment["PIP_EXTRA_INDEX_URL"]
    if environment.get("PIP_FIND_LINKS"):
        translated["UV_FIND_LINKS"] = ",".join(environment["PIP_FIND_LINKS"].split())
    return {**translated, **environment}


def index_variables(indexes: Sequence[str]) -> dict[str, str]:
    """uv tries the default index last."""
    if not indexes:
        return {}
    return {"UV_DEFAULT_INDEX": indexes[-1], **({"UV_INDEX": " ".join(indexes[:-1])} if indexes[:-1] else {})}


def _mirror_for(address: str, mirrors: Sequence[Mirror]) -> Mirror | None:
    """The mirror with the longest matching prefix, as git chooses it."""
    return max((each for each in mirrors if address.startswith(each.of)), key=lambda each: len(each.of), default=None)


def mirrored(address: str, mirrors: Sequence[Mirror]) -> str:
    mirror = _mirror_for(address, mirrors)
    return mirror.at + address.removeprefix(mirror.of) if mirror else address


def git_variables(mirrors: Sequence[Mirror]) -> dict[str, str]:
    """git itself rewrites the addresses, so that submodules and git+https requirements follow."""
    rules = [mirror for mirror in mirrors if "://" in mirror.of]
    variables = {"GIT_CONFIG_COUNT": str(len(rules))} if rules else {}
    for index, mirror in enumerate(rules):
        variables |= {f"GIT_CONFIG_KEY_{index}": f"url.{mirror.at}.insteadOf", f"GIT_CONFIG_VALUE_{index}": mirror.of}
    return variables


def require_useful_mirrors(spec: EnvironmentSpec, image: Image) -> None:
    """Refuses a mirror that cannot apply. Any mirror of a URL may apply, to apt or to a git submodule."""
    for mirror in image.mirrors:
        if ("://" in mirror.of) != ("://" in mirror.at):
            raise InputError(
                f"`image.mirrors` puts {mirror.at} in place of {mirror.of}. Give two URLs, or two names of images."
            )
        if "://" not in mirror.of and _mirror_for(spec.container.base, image.mirrors) != mirror:
            raise InputError(
                f"`image.mirrors` has a mirror of {mirror.of}, but the base image is {spec.container.base}. "
                "Give the start of that, or a URL with its https://."
            )


def require_wheels(spec: EnvironmentSpec, target: str) -> None:
    """Checks for the wheels that the user must supply. A build would miss them only after its longest downloads."""
    links = [link for link in uv_environment(os.environ).get("UV_FIND_LINKS", "").split(",") if link]
    if any(link.startswith(("http://", "https://")) for link in links):
        return
    files = [file for link in links for file in Path(link.removeprefix("file://")).glob("*.whl")]
    found = {_normalized(file.name.partition("-")[0]) for file in files}
    missing = [
        f"{', '.join(names)} ({step.name})"
        for step in (*spec.steps, *spec.compiled)
        if step.only in (None, target) and (names := [name for name in step.wheels if _normalized(name) not in found])
    ]
    if missing:
        raise InputError(
            f"The engines need wheels that no index has: {'; '.join(missing)}. Put them in a folder and name it in "
            "PIP_FIND_LINKS, or use engines that are installed already, with `image.prebuilt` or `image.python`."
        )


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
