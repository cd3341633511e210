"""The recipe's `image` section."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from reprise.artifacts.recipe.sections.base import Section
from reprise.artifacts.redaction import has_token

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = r"(?:localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+)"
_REPOSITORY = rf"{_HOST}(?:/{_PART})+"
_TAG = r":\w[\w.-]{0,127}"
_DIGEST = r"@sha256:[0-9a-f]{64}"


def _text(pattern: str, kind: str) -> AfterValidator:
    def check(text: str) -> str:
        if re.search(r"https?://[^/\s]*@|^[^/\s]*:[^/\s]*@(?!sha256:)", text) or has_token(text):
            raise ValueError("a URL has credentials, which would be stored; put them in ~/.netrc")
        if not (text.isprintable() and re.fullmatch(pattern, text, re.ASCII)):
            raise ValueError(f"{text!r} is not {kind}")
        return text

    return AfterValidator(check)


_Requirement = Annotated[str, _text(r"[A-Za-z0-9].*", "a pip requirement, such as sympy==1.14.0")]
_SystemPackage = Annotated[str, _text(r"[a-z0-9][a-z0-9.+-]*(=[\w.+:~-]+)?", "an apt package, such as libnuma-dev")]
_Index = Annotated[str, _text(r"https?://[^\s?#]+", "the URL of an index, such as https://mirror.example/simple")]
_Prefix = Annotated[str, _text(r"\w[\w.:/~%+-]*", "the start of an address, such as https://mirror.example/git/")]
_Module = Annotated[str, _text(r"[A-Za-z_]\w*", "the name of a top-level Python package, such as sglang")]
_Path = Annotated[str, _text(r".+", "a path")]
_Repository = Annotated[
    str, _text(_REPOSITORY, "HOST/NAME in lower case and without a tag, such as registry.example/team/reprise")
]
_Reference = Annotated[
    str,
    _text(
        rf"{_REPOSITORY}(?:{_TAG})?(?:{_DIGEST})?",
        "HOST/NAME:TAG or HOST/NAME@sha256:DIGEST, such as registry.example/team/engines:1",
    ),
]


class Patch(Section):
    """A patch that is applied to an installed Python package."""

    package: _Module
    """The package to patch, by the name that Python imports, such as `sglang`."""
    file: _Path
    """The path of a unified diff, as `git diff` writes it in that package's repository."""


class Mirror(Section):
    """A rule that redirects downloads to a mirror."""

    of: _Prefix
    """The prefix to replace in the address of a base image, git source, download or apt source."""
    at: _Prefix
    """The mirror's prefix, which takes its place."""


class Image(Section):
    """The container image or virtual environment that the engines run in."""

    packages: tuple[_Requirement, ...] = ()
    """Extra pip requirements for the engines' environment, such as those that your reward imports."""
    system_packages: tuple[_SystemPackage, ...] = ()
    """Extra apt packages for the container image."""
    patches: tuple[Patch, ...] = ()
    """Patches to installed Python packages, applied in order."""
    indexes: tuple[_Index, ...] = ()
    """URLs of Python package indexes, tried in order. An empty list uses the default index."""
    mirrors: tuple[Mirror, ...] = ()
    """Mirrors for everything else that a build downloads: base images, git sources, files and apt packages."""
    base: _Reference | None = None
    """The container image to build on, which needs bash and apt. Null means the one that Reprise pins for the
    accelerator."""
    platform: Literal["x86_64", "aarch64"] | None = None
    """The CPU architecture of the nodes. Null means that of this machine."""
    tool: Literal["docker", "podman", "buildah"] | None = None
    """The program that builds the image. Null means the first of docker, podman and buildah that works on this
    machine."""
    repository: _Repository | None = None
    """The registry repository that the built image is pushed to, as `HOST/NAME`. A `kuberay` pool needs either this or
    `image.prebuilt`."""
    insecure_registry: bool = False
    """Allows plain HTTP to the registry, or a certificate that cannot be verified."""
    prebuilt: _Reference | None = None
    """An existing image that a `kuberay` pool uses as it is, so nothing is built. Null builds one."""
    python: _Path | None = None
    """The path of a Python interpreter on the nodes that already has the engines, so nothing is built. Null uses the
    environment or image that Reprise builds."""
