import json
import subprocess
from pathlib import Path

import pytest

from reprise.artifacts.errors import EngineError, InputError
from reprise.engines.pools.backends import provide_environment
from reprise.flows.recipe_files import read_recipe
from tests.engines.images.fixtures import PASSWORD, digest_of_file, write_patch, write_wheel
from tests.engines.images.site import stand_in_site
from tests.watching import free_ports


@pytest.fixture
def site(tmp_path, monkeypatch):
    with stand_in_site(tmp_path / "it's $HOME, é", monkeypatch) as site:
        yield site


@pytest.fixture
def provide(site):
    def provide(*overrides):
        recipe = read_recipe(
            "demo", ["pool.kind=kuberay", f"image.repository={site.repository}", *overrides], site.folder
        )
        return provide_environment(recipe, site.folder / "images", site.folder / "build.log", lambda _: None)

    return provide


@pytest.mark.parametrize(
    ("tool", "start", "push"),
    [
        ("docker", ["buildx", "build", "--load"], ["push"]),
        ("podman", ["build", "--format=docker", "--layers"], ["push", "--tls-verify=false"]),
        ("buildah", ["build", "--format=docker", "--layers"], ["push", "--tls-verify=false"]),
    ],
)
def test_the_tool_that_is_there_builds_and_pushes_once(site, provide, tool, start, push):
    site.install(tool)
    first = provide("image.platform=aarch64")
    (manifest,) = (site.folder / "manifests").iterdir()
    assert (first.built, first.image) == (True, f"{site.repository}@{digest_of_file(manifest)}")

    (site.folder / "bin" / tool).unlink()
    assert provide("image.platform=aarch64") == first.model_copy(update={"built": False})
    (build, pushed), name = site.calls(), f"{site.repository}:{manifest.name}"
    assert build[:4] == [tool, *start] and {"--platform=linux/arm64", f"--tag={name}"} <= set(build)
    assert "--tls-verify=false" not in build  # the base image is not on loopback
    assert pushed == [tool, *push, name]


def test_a_docker_without_its_daemon_is_passed_over(site, provide):
    site.install("docker")
    (site.folder / "docker.broken").touch()
    with pytest.raises(
        InputError, match=r"`docker info` fails \(Cannot connect.*podman is not on PATH; buildah is not"
    ):
        provide()
    site.install("buildah")
    provide()
    assert site.calls()[0][0] == "buildah"


def test_only_what_an_image_holds_builds_it_again(site, provide):
    site.install("podman")
    for name, version in [("a.patch", 1), ("moved.patch", 1), ("other.patch", 2)]:
        write_patch(site.folder / name, "sglang", "old", f"version = {version}")
    patch = "image.patches=[{package: sglang, file: a.patch}]"
    changes = {
        "reward.name=mine.py:reward": False,
        "image.patches.0.file=moved.patch": False,
        "image.indexes=[https://mirror.invalid/simple]": False,
        "image.mirrors=[{of: docker.io/, at: mirror.invalid/hub/}]": False,
        "image.patches.0.file=other.patch": True,
        "image.packages=[sympy]": True,
        "image.system_packages=[jq]": True,
        "image.base=mirror.invalid/debian:13": True,
        "image.platform=aarch64": True,
    }
    provide(patch, "image.platform=x86_64")
    assert {change: provide(patch, "image.platform=x86_64", change).built for change in changes} == changes


def test_credentials_and_wheels_reach_the_build_but_not_its_containerfile(site, provide, monkeypatch):
    site.install("docker")
    index = f"https://me:{PASSWORD}$'@mirror.invalid/simple"
    wheel = write_wheel(site.folder.parent / "wheels", "own", 1)
    monkeypatch.setenv("PIP_INDEX_URL", index)
    monkeypatch.setenv("PIP_FIND_LINKS", f"{wheel.parent} https://mirror.invalid/links")
    (site.folder / ".netrc").write_text(f"default login me password {PASSWORD}")
    provide()

    secrets = dict(word.removeprefix("--secret=id=").split(",src=") for word in site.calls()[0] if "--secret" in word)
    assert PASSWORD in (site.built / Path(secrets["netrc"]).name).read_text()
    show = ["bash", "-c", '. "$0"; echo "$UV_DEFAULT_INDEX $UV_FIND_LINKS"', site.built / Path(secrets["sources"]).name]
    assert subprocess.check_output(show, text=True) == f"{index} /run/wheels,https://mirror.invalid/links\n"
    assert not any(Path(file).exists() for file in secrets.values())

    context = site.built / "context"
    assert {path.name for path in context.rglob("*")} == {"Containerfile", "wheels", wheel.name}
    assert PASSWORD not in (context / "Containerfile").read_text() + str(site.calls())


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (
            "#9 1.20 error: No solution found\n#9 1.21   cause: nowhere is unknown\n"
            '#9 ERROR: process "/bin/bash -c uv" did not complete\n'
            'ERROR: failed to solve: process "/bin/bash -c uv" did not complete successfully: exit code: 1',
            "No solution found cause: nowhere is unknown$",
        ),
        ('E: Unable to locate package jqq\nError: building at STEP "RUN apt-get": exit status 100', "package jqq$"),
        ("exec /bin/bash: exec format error\nError: building at STEP", "`image.platform`.*QEMU"),
        ("Error: creating build container: manifest unknown", "manifest unknown$"),
    ],
)
def test_a_failed_build_names_its_cause_and_pushes_nothing(site, provide, output, cause):
    site.install("docker")
    (site.folder / "failure").write_text(output)
    with pytest.raises(EngineError, match=cause):
        provide()
    assert len(site.calls()) == 1


def test_a_prebuilt_image_is_pinned_to_its_digest(site, provide):
    manifest = site.folder / "manifests" / "v1"
    manifest.write_text("{}")
    pinned = f"{site.repository}@{digest_of_file(manifest)}"

    def prebuilt(reference, *more):
        return provide("image.repository=null", f"image.prebuilt={reference}", *more)

    found = prebuilt(f"{site.repository}:v1", "image.python=/usr/bin/python3")
    assert (found.image, found.python, found.built) == (pinned, Path("/usr/bin/python3"), False)
    with pytest.raises(InputError, match=r"v2, which .* does not show"):
        prebuilt(f"{site.repository}:v2")
    closed = f"127.0.0.1:{free_ports(1)[0]}/engines"
    assert prebuilt(f"{closed}:v1@{digest_of_file(manifest)}").image == f"{closed}@{digest_of_file(manifest)}"
    with pytest.raises(EngineError, match="gave no answer"):
        prebuilt(f"{closed}:v1")


def test_a_registry_that_wants_a_login_says_so_before_the_build(site, provide):
    site.install("docker")
    (site.folder / ".docker" / "config.json").write_text(json.dumps({"credsStore": "vault"}))
    with pytest.raises(InputError, match=r"log in with `docker login 127\.0\.0\.1:"):
        provide()
    assert site.calls() == []

    helper = site.folder / "bin" / "docker-credential-vault"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': 'me', 'Secret': PASSWORD})}'\n")
    helper.chmod(0o755)
    assert provide().built
