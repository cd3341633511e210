"""Renders a spec as a Containerfile. What changes least comes first, so that a user's change reuses the slow layers."""

import platform
from collections.abc import Sequence
from pathlib import Path
from shlex import join, quote

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.recipe.sections.image import Image, Mirror
from reprise.engines.images.scripts import (
    ACTIVE_VARIABLE,
    Script,
    activation,
    build_settings,
    import_check,
    install_scripts,
    user_scripts,
    write_lines,
)
from reprise.engines.images.sources import mirrored
from reprise.engines.images.spec import EnvironmentSpec

ROOT = Path("/opt/reprise")
PYTHON = ROOT / "bin" / "python"
IMAGE_VARIABLE = "REPRISE_IMAGE"
WHEELS = Path("/run/wheels")
SECRETS = {
    "sources": ["/run/secrets/sources"],
    "certificates": ["/run/secrets/certificates"],
    "netrc": ["/root/.netrc", "/etc/apt/auth.conf.d/netrc.conf"],
}
"""Where each build secret is mounted. A build works without any of them."""
OCI_PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}

_UV = "uv==0.13.15"
_TOOLS = ("bubblewrap", "ca-certificates", "patch")  # the first is the sandbox of the `code` reward


def image_platform(image: Image) -> str:
    machine = image.platform or platform.machine().replace("arm64", "aarch64")
    if machine not in OCI_PLATFORMS:
        raise InputError(f"There are no engines for {machine}. Set `image.platform` to {' or '.join(OCI_PLATFORMS)}.")
    return machine


def image_tag(spec: EnvironmentSpec, image: Image) -> str:
    """A tag that changes whenever the image would. Mirrors and indexes do not count, as they hold the same packages."""
    machine = image_platform(image)
    return f"{spec.digest}-{machine}-{digest_of(render(spec, Image.model_validate({'platform': machine})))[:8]}"


def render(spec: EnvironmentSpec, image: Image, *, wheels: bool = False) -> str:
    """The Containerfile. It reads only the patches from the build context, and with `wheels` a folder of that name."""
    machine = image_platform(image)
    mounts = [f"--mount=type=secret,id={name},target={path}" for name, paths in SECRETS.items() for path in paths]
    mounts += [f"--mount=type=bind,source={WHEELS.name},target={WHEELS}"] * wheels

    def layer(script: Script, downloads: bool = True) -> str:
        copies = "".join(f"COPY {file} {ROOT / file}\n" for file in script.files)
        commands = "; \\\n    ".join([f". {ROOT}/build.sh", *script.commands])
        run = " \\\n    ".join([*(mounts if downloads else []), commands])
        return f"# {script.title}\n{copies}RUN {run}"

    layers = [
        f"FROM --platform={OCI_PLATFORMS[machine]} {mirrored(spec.container.base, image.mirrors)}",
        'USER root\nSHELL ["/bin/bash", "-c"]',
        "# What every layer starts with\nRUN " + "; \\\n    ".join(_settings_file(spec, image)),
        layer(
            Script("System packages", [*_apt_mirrors(image.mirrors), *_apt([*_TOOLS, *spec.container.system_packages])])
        ),
        layer(Script("Python and uv", _python(spec))),
        "# Activation: by the entrypoint, and by any bash that takes its place\nRUN "
        + "; \\\n    ".join(_activation_files(spec)),
        f"ENV PATH={ROOT}/bin:$PATH BASH_ENV={ROOT}/activate.sh",
        *map(layer, install_scripts(spec, image, "image", machine)),
    ]
    if spec.container.extra:
        layers.append(layer(Script("`image.system_packages`", _apt(spec.container.extra))))
    layers += [
        *(layer(script, downloads=not script.files) for script in user_scripts(spec)),
        layer(import_check(spec), downloads=False),
        f'ENV {IMAGE_VARIABLE}={spec.digest}\nENTRYPOINT ["{ROOT}/entrypoint"]\nCMD ["/bin/bash"]',
    ]
    return "\n\n".join(layers) + "\n"


def _settings_file(spec: EnvironmentSpec, image: Image) -> list[str]:
    sources = SECRETS["sources"][0]
    lines = [
        "set -eo pipefail",
        f"cd {ROOT}",
        f"if [ -f {sources} ]; then . {sources}; fi",
        *build_settings(spec, image),
        f'export PATH="{ROOT}/installer/bin:$PATH" UV_PYTHON={PYTHON} UV_NO_CACHE=1 UV_BREAK_SYSTEM_PACKAGES=1',
        "export DEBIAN_FRONTEND=noninteractive",
    ]
    return [f"mkdir -p {ROOT}", write_lines(f"{ROOT}/build.sh", lines)]


def _apt_mirrors(mirrors: Sequence[Mirror]) -> list[str]:
    rewrites = [
        word
        for mirror in sorted(mirrors, key=lambda mirror: -len(mirror.of))
        if "://" in mirror.of
        # After a match, `t` skips the shorter ones.
        for word in ("-e", "s| {}| {}|".format(mirror.of.replace(".", r"\."), mirror.at), "-e", "t")
    ]
    lists = r"find /etc/apt -type f \( -name '*.list' -o -name '*.sources' \)"
    return [f"{lists} -exec sed -i {join(rewrites)} {{}} +"] if rewrites else []


def _apt(packages: Sequence[str]) -> list[str]:
    # As root, because apt's own user cannot read a secret.
    apt = 'apt-get -o APT::Sandbox::User=root ${SSL_CERT_FILE:+-o "Acquire::https::CaInfo=$SSL_CERT_FILE"}'
    return [
        f"{apt} update",
        f"{apt} install --yes --no-install-recommends {join(packages)}",
        "apt-get clean",
        "rm -rf /var/lib/apt/lists/*",
    ]


def _python(spec: EnvironmentSpec) -> list[str]:
    wanted = " or ".join(spec.pythons)
    refusal = quote(f"error: the base image's python3 is not Python {wanted}. Choose another `image.base`.")
    commands = [
        """version=$(python3 -c 'import sys; print(*sys.version_info[:2], sep=".")')""",
        f'case "$version" in {"|".join(spec.pythons)}) ;; *) echo {refusal} >&2; exit 1 ;; esac',
        "index=${UV_DEFAULT_INDEX:-${UV_INDEX_URL:-}}",
        'if [ -n "$index" ]; then export PIP_INDEX_URL="$index"; fi',
        'export PIP_EXTRA_INDEX_URL="${UV_INDEX:-}" PIP_FIND_LINKS="${UV_FIND_LINKS//,/ }"',
        # uv takes an index without TLS as it is, and pip only if told to.
        "for url in $index ${UV_INDEX:-}; do case $url in http://*) host=${url#http://}; host=${host%%/*}",
        'export PIP_TRUSTED_HOST="${PIP_TRUSTED_HOST:-} ${host##*@}" ;; esac; done',
        f"python3 -m pip install --quiet --no-cache-dir --disable-pip-version-check --target installer {_UV}",
        "base=$(python3 -c 'import sys; print(sys.executable)')",
    ]
    if not spec.in_base:
        return [*commands, 'uv venv --no-project --allow-existing --python "$base" .']
    # A script, since a link would leave a virtual environment of the base's behind.
    launcher = """printf '#!/bin/sh\\nexec %s "$@"\\n' "$base" > bin/python"""
    return [*commands, "mkdir bin", launcher, "chmod +x bin/python"]


def _activation_files(spec: EnvironmentSpec) -> list[str]:
    path = f'case ":$PATH:" in *:{ROOT}/bin:*) ;; *) export PATH="{ROOT}/bin:$PATH" ;; esac'
    # A login shell may have reset PATH.
    profile = f'if [ -n "$BASH_VERSION" ]; then unset {ACTIVE_VARIABLE}; . {ROOT}/activate.sh; fi'
    return [
        "set -e",
        write_lines(f"{ROOT}/activate.sh", [path, *activation(spec)]),
        write_lines("/etc/profile.d/reprise.sh", [profile]),
        write_lines(f"{ROOT}/entrypoint", ["#!/bin/bash", f". {ROOT}/activate.sh", 'exec "$@"']),
        f"chmod +x {ROOT}/entrypoint",
    ]
