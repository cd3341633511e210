"""Builds a spec as an image with docker, podman or buildah, for pools that start containers."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.locks import is_locked, locked
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.sections.image import Image
from reprise.engines.images.build_log import BUILD_SECONDS, build_error, scrubbed
from reprise.engines.images.containerfile import (
    OCI_PLATFORMS,
    PYTHON,
    SECRETS,
    WHEELS,
    image_platform,
    image_tag,
    render,
)
from reprise.engines.images.registry import Repository
from reprise.engines.images.sources import OWN_SOURCES, mirrored, require_wheels, uv_environment
from reprise.engines.images.spec import EnvironmentSpec, write_patches
from reprise.engines.system.processes import run_to_end

_LOCAL_NAME = "localhost/reprise"
_PROBE_SECONDS = 30
# docker's client is often there without a daemon, or without the BuildKit that secrets need.
_PROBES = {"docker": (["info"], ["buildx", "version"]), "podman": (["info"],), "buildah": (["info"],)}
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")
_PASSED_ON = (*OWN_SOURCES, "UV_EXTRA_INDEX_URL", "UV_INSECURE_HOST", "UV_HTTP_TIMEOUT", "PIP_TRUSTED_HOST", "MAX_JOBS")
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")


def ensure_image(
    spec: EnvironmentSpec, images: Path, log: Path, log_info: Callable[[str], None], image: Image
) -> Environment:
    """Builds the image and pushes it to `image.repository`, unless it is there already.

    Without a repository, the image stays in the build tool's local store.
    """
    tag = image_tag(spec, image)
    name = f"{image.repository or _LOCAL_NAME}:{tag}"
    repository = Repository(image.repository, image.insecure_registry) if image.repository else None

    def look_up() -> str | None:
        if repository is None:
            return name if _find_tool(image.tool).has(name) else None
        return f"{repository.name}@{digest}" if (digest := repository.digest_of(tag)) else None

    lock_file = images / f"{tag}.lock"
    if is_locked(lock_file):
        log_info("waiting for another run's build of the image")
    with locked(lock_file):
        if must_build := (found := look_up()) is None:
            require_wheels(spec, "image")
            tool = _find_tool(image.tool)
            with scrubbed(log):
                log_info(f"building {name} with {tool.name}; the log is {log}")
                _build(spec, image, tool, name, log)
                if repository:
                    log_info("pushing it")
                    _run(tool.push(name, repository.is_insecure), log, "pushed")
            if (found := look_up()) is None:
                raise EngineError(f"{tool.name} ended without an error, but {name} is not there.", log)
    return Environment(digest=spec.digest, python=PYTHON, built=must_build, image=found)


def _build(spec: EnvironmentSpec, image: Image, tool: "_Tool", name: str, log: Path) -> None:
    base = Repository(mirrored(spec.container.base, image.mirrors))
    insecure = base.is_insecure or (image.insecure_registry and base.host == Repository(name).host)
    with _build_context(spec, image) as (folder, secrets):
        platform = OCI_PLATFORMS[image_platform(image)]
        _run(tool.build(folder, name, platform, secrets, insecure), log, "built")


def _run(command: list[str], log: Path, done: str) -> None:
    if run_to_end(command, log, os.environ, BUILD_SECONDS):
        if "exec format error" in log.read_text("utf-8", "replace").lower():
            cause = "this machine cannot run programs of `image.platform`. Build on such a machine, or install QEMU."
            raise EngineError(f"The image could not be {done}: {cause}", log)
        raise build_error(f"The image could not be {done}", log)


@dataclass(frozen=True)
class _Tool:
    """The command lines of docker, podman or buildah."""

    name: str

    def build(self, context: Path, tag: str, platform: str, secrets: Mapping[str, str], insecure: bool) -> list[str]:
        """`insecure` skips the check of the certificate of the base image's registry."""
        if self.name == "docker":
            own = ["buildx", "build", "--load", "--progress=plain", "--provenance=false"]
        else:
            # The OCI format has no SHELL.
            own = ["build", "--format=docker", "--layers", "--force-rm", *self._trust(insecure)]
        # The host's network, which is where a site's mirrors and proxies are reached.
        common = ["--network=host", f"--platform={platform}", f"--tag={tag}", f"--file={context / 'Containerfile'}"]
        mounted = [f"--secret=id={name},src={file}" for name, file in secrets.items()]
        return [self.name, *own, *common, *mounted, str(context)]

    def push(self, tag: str, insecure: bool) -> list[str]:
        return [self.name, "push", *self._trust(insecure), tag]

    def has(self, tag: str) -> bool:
        inspect = ["inspect", "--type=image"] if self.name == "buildah" else ["image", "inspect"]
        return not _problem([self.name, *inspect, tag])

    def _trust(self, insecure: bool) -> list[str]:
        """docker has no such flag: its daemon keeps a list of insecure registries."""
        return ["--tls-verify=false"] if insecure and self.name != "docker" else []


def _find_tool(wanted: str | None) -> _Tool:
    problems = []
    for name in [wanted] if wanted else _PROBES:
        if not (problem := next(filter(None, (_problem([name, *probe]) for probe in _PROBES[name])), None)):
            return _Tool(name)
        problems.append(problem)
    raise InputError(
        f"Nothing here can build an image: {'; '.join(problems)}. Install one, or build the image on another machine "
        "with `reprise image build`."
    )


def _problem(command: list[str]) -> str | None:
    if shutil.which(command[0]) is None:
        return f"{command[0]} is not on PATH"
    try:
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"`{' '.join(command)}` did not end in {_PROBE_SECONDS} s"
    message = ended.stderr.decode(errors="replace").strip().partition("\n")[0].rstrip(".")
    return f"`{' '.join(command)}` fails ({message})" if ended.returncode else None


@contextmanager
def _build_context(spec: EnvironmentSpec, image: Image) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yields the build context's folder, and the file of each build secret by its id. Secrets stay out of every layer.

    Neither is in the workspace, which others may read, and whose path may have a comma that would split `--secret`.
    """
    environment = uv_environment(os.environ)
    variables = {
        name: environment[name] for name in (*_PASSED_ON, *_PROXIES, *map(str.upper, _PROXIES)) if environment.get(name)
    }
    with tempfile.TemporaryDirectory(prefix="reprise-image-") as scratch:
        folder = Path(scratch, "context")
        folder.mkdir()
        if "UV_FIND_LINKS" in variables:
            variables["UV_FIND_LINKS"] = _copy_wheels(variables["UV_FIND_LINKS"], folder / WHEELS.name)
        write_text(folder / "Containerfile", render(spec, image, wheels=(folder / WHEELS.name).exists()))
        write_patches(spec.patches, folder)

        given = {
            "netrc": environment.get("NETRC") or str(Path.home() / ".netrc"),
            "certificates": next(filter(None, map(environment.get, _CERTIFICATE_VARIABLES)), ""),
        }
        secrets = {
            name: str(shutil.copy(file, Path(scratch, name))) for name, file in given.items() if Path(file).is_file()
        }
        if "certificates" in secrets:
            variables |= dict.fromkeys(_CERTIFICATE_VARIABLES, SECRETS["certificates"][0])
        sources = Path(scratch, "sources")
        write_text(
            sources, "".join(f"export {name}={quote(value)}\n" for name, value in variables.items()), private=True
        )
        yield folder, {**secrets, "sources": str(sources)}


def _copy_wheels(links: str, wheels: Path) -> str:
    """Copies the wheels of local find-links folders into the context. Returns the links as the build sees them."""
    addresses = [link for link in links.split(",") if link.startswith(("http://", "https://"))]
    for link in links.split(","):
        if link in addresses or not link:
            continue
        if not (folder := Path(link.removeprefix("file://"))).is_dir():
            raise InputError(f"PIP_FIND_LINKS or UV_FIND_LINKS lists {link}, which is no folder. Correct it.")
        wheels.mkdir(exist_ok=True)
        for file in [*folder.glob("*.whl"), *folder.glob("*.tar.gz")]:
            if not (copy := wheels / file.name).exists():
                try:
                    copy.hardlink_to(file.resolve())
                except OSError:
                    shutil.copy(file, copy)
    return ",".join([str(WHEELS)] * wheels.exists() + addresses)
