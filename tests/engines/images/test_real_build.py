"""The CPU image for real: built on a Debian of debootstrap's, and pushed to a registry on loopback."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import pytest

from reprise.artifacts.recipe.sections.image import Image
from reprise.engines.images.container import ensure_image
from reprise.engines.images.spec import EnvironmentSpec
from tests.engines.images.fixtures import BASIC, PASSWORD, private_files, write_patch, write_wheel
from tests.watching import eventually, free_ports

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ["buildah", "debootstrap", "docker-registry"])),
        reason="needs root, and Debian's buildah, debootstrap and docker-registry",
    ),
]
PASSWORD_BCRYPT = "$2b$04$nFbBredvghDtSVoiXsp6OOPn.bpAcmfwZ4i7y9XqZvRXgakpXyXK2"


@dataclass
class Site:
    folder: Path
    registry: str
    files: str
    variables: dict[str, str]

    def run(self, *command):
        ended = subprocess.run(command, env=self.variables, cwd=self.folder, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout.strip()

    def build(self, *overrides):
        settings = [
            "image.tool=buildah",
            f"image.repository={self.registry}/team/engines",
            f"image.base={self.registry}/debian:bookworm",
            "image.packages=[private==1]",
            f"image.patches=[{{package: private, file: {json.dumps(str(self.folder / 'a fix.patch'))}}}]",
        ]
        command = [Path(sys.executable).with_name("reprise"), "image", "build", "demo", "--json", *settings, *overrides]
        start = time.monotonic()
        ended = subprocess.run(command, env=self.variables, cwd=self.folder, capture_output=True, text=True)
        print(f"`reprise image build {' '.join(overrides)}` took {time.monotonic() - start:.2f} s")
        assert PASSWORD not in ended.stdout + ended.stderr
        return json.loads(ended.stdout)

    def get(self, path):
        headers = {"Authorization": BASIC, "Accept": "application/vnd.docker.distribution.manifest.v2+json"}
        return httpx.get(f"http://{self.registry}/v2/team/engines/{path}", headers=headers, timeout=300)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    folder, registry = root / "it's $HOME é", f"127.0.0.1:{free_ports(1)[0]}"
    write_patch(folder / "a fix.patch", "private", "version = 1", "version = 'patched'")
    write_wheel(root / "index" / "private", "private", 1)
    (root / "htpasswd").write_text(f"me:{PASSWORD_BCRYPT}\n")
    (folder / "netrc").write_text(f"machine 127.0.0.1 login me password {PASSWORD}\n")
    (root / "storage.conf").write_text(f'[storage]\ndriver="overlay"\ngraphroot="{root}/store"\nrunroot="{root}/run"\n')
    settings = {
        "version": "0.1",
        "http": {"addr": registry},
        "storage": {"filesystem": {"rootdirectory": str(root / "registry")}},
        "auth": {"htpasswd": {"realm": "site", "path": str(root / "htpasswd")}},
    }
    (root / "registry.yml").write_text(json.dumps(settings))

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{registry}/v2/").status_code == 401

    command = ["docker-registry", "serve", root / "registry.yml"]
    with private_files(root / "index") as index, (root / "registry.log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
        variables = {
            **os.environ,
            "REPRISE_HOME": str(folder / "workspace"),
            "CONTAINERS_STORAGE_CONF": str(root / "storage.conf"),
            "REGISTRY_AUTH_FILE": str(root / "auth.json"),
            # It needs no cgroups, which a CI's own container often lacks.
            "BUILDAH_ISOLATION": "chroot",
            # Both ways of giving a password, so that both are looked for afterwards.
            "NETRC": str(folder / "netrc"),
            "PIP_EXTRA_INDEX_URL": f"http://me:{PASSWORD}@{index}/",
        }
        site = Site(folder, registry, index, variables)
        try:
            eventually(is_up)
            site.run("buildah", "login", "--tls-verify=false", "--username=me", f"--password={PASSWORD}", registry)
            site.run("debootstrap", "--variant=minbase", "bookworm", root / "debian")
            base = site.run("buildah", "from", "scratch")
            site.run("buildah", "add", base, root / "debian", "/")
            site.run("buildah", "commit", "--rm", "--tls-verify=false", base, f"docker://{registry}/debian:bookworm")
            yield site
        finally:
            server.terminate()
            server.wait(30)
            subprocess.run(["buildah", "rm", "--all"], env=variables, capture_output=True)
            subprocess.run(["umount", root / "store" / "overlay"], capture_output=True)
            for big in ("store", "registry", "debian"):
                shutil.rmtree(root / big, ignore_errors=True)


@pytest.fixture(scope="module")
def first(site):
    result = site.build()
    assert "error" not in result, result["error"]
    return result


def test_the_image_is_pushed_by_digest_and_the_engines_import_in_it(site, first):
    stored = site.get(f"manifests/{first['tag']}")
    assert first["built"]
    assert first["image"] == f"{site.registry}/team/engines@{stored.headers['docker-content-digest']}"
    print(f"{sum(layer['size'] for layer in stored.json()['layers']) / 1e6:.0f} MB in the registry")

    container = site.run("buildah", "from", "--tls-verify=false", "--pull-always", first["image"])
    inside = ["buildah", "run", container, "--"]
    program = "import megatron.core, os, private, ray; print(private.version, os.environ['REPRISE_IMAGE'])"
    said = site.run(*inside, "/opt/reprise/entrypoint", first["python"], "-c", program)
    assert said.splitlines()[-1] == f"patched {first['digest']}"
    for flags in ("-c", "-lc"):  # as KubeRay starts a node
        assert site.run(*inside, "/bin/bash", flags, "ray --version").startswith("ray, version")
    engines = "import reprise.engines.jobs.train, sglang.srt.server_args"
    with_code = [f"--volume={Path(__file__).parents[3]}:/code:ro", "--env=PYTHONPATH=/code/src"]
    site.run("buildah", "run", *with_code, container, "--", first["python"], "-c", engines)


def test_a_second_build_needs_only_the_registry(site, first):
    second = replace(site, variables={**site.variables, "PATH": ""}).build()
    assert (second["built"], second["image"]) == (False, first["image"])


def test_a_patch_that_does_not_apply_fails_the_build_and_nothing_is_pushed(site, first):
    stale = write_patch(site.folder / "stale.patch", "private", "version = 0", "version = 2")
    result = site.build(f"image.patches.0.file={stale}")
    assert "`image.patches.0` does not apply to the installed private" in result["error"]
    assert site.get("tags/list").json()["tags"] == [first["tag"]]
    log = Path(result["error"].rpartition("Log: ")[2]).read_text()
    assert "Using cache" in log and "Installed " not in log


def test_the_password_is_in_no_layer_history_or_log(site, first):
    secrets = [PASSWORD.encode(), BASIC.removeprefix("Basic ").encode()]
    manifest = site.get(f"manifests/{first['tag']}").json()
    history = site.get(f"blobs/{manifest['config']['digest']}").content
    logs = [log.read_bytes() for log in (site.folder / "workspace" / "logs").iterdir()]
    assert b"private==1" in history and any(b"private==1" in log for log in logs)
    assert not any(secret in text for secret in secrets for text in [history, *logs])

    has_the_patch = False
    for layer in manifest["layers"]:
        files = gzip.decompress(site.get(f"blobs/{layer['digest']}").content)
        has_the_patch |= b"version = 'patched'" in files
        found = any(secret in files for secret in secrets)
        assert not found, layer["digest"]
    assert has_the_patch


@pytest.mark.parametrize("tool", ["buildah", "podman"])
def test_a_vendors_base_keeps_its_packages_and_its_scripts_hold_however_a_node_starts(site, tool, monkeypatch):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    base = site.run("buildah", "from", "--tls-verify=false", f"{site.registry}/debian:bookworm")
    # Its `engine` declares a dependency that no index has, so an attempt to install that again fails.
    wheel = write_wheel(site.folder / "vendor", "engine", 1, requires="nowhere")
    site.run("buildah", "copy", base, wheel, "/")
    prepare = (
        "apt-get update && apt-get install --yes --no-install-recommends python3-pip"
        f" && pip install --no-index --no-deps --break-system-packages /{wheel.name}"
        " && echo 'export TOOLKIT=on PATH=$PATH:/toolkit; echo chatter' > /set_env.sh"
    )
    site.run("buildah", "run", base, "sh", "-c", prepare)
    site.run("buildah", "commit", "--rm", "--tls-verify=false", base, f"docker://{site.registry}/vendor:{tool}")
    download = "https://vendor.invalid/private-1-py3-none-any.whl"
    settings = {
        "pythons": ["3.11"],
        "torch": "engine==1",
        "in_base": ["engine==1"],
        "resolved": ["six==1.17.0"],
        "steps": [{"name": "kernels", "download": download, "run": ["[ $TOOLKIT = on ]", "uv pip install ./*.whl"]}],
        "scripts": ["/set_env.sh"],
        "imports": ["engine", "private", "six"],
        "known_good": ["engine", "six"],
        "container": {"base": f"vendor.invalid/vendor:{tool}", "system_packages": ["curl"]},
        "extra": [],
    }
    mirrors = [
        {"of": "vendor.invalid/", "at": f"{site.registry}/"},
        {"of": "https://vendor.invalid/", "at": f"http://{site.files}/private/"},
        {"of": "http://deb.debian.org/debian", "at": "http://deb.debian.org:80/debian"},
    ]
    image = Image(tool=tool, repository=f"{site.registry}/team/vendor", mirrors=mirrors)
    for name, value in site.variables.items():
        monkeypatch.setenv(name, value)
    log = site.folder / f"{tool}.log"
    built = ensure_image(EnvironmentSpec.model_validate(settings), site.folder, log, print, image)

    inside = ["buildah", "run", site.run("buildah", "from", "--tls-verify=false", built.image), "--"]
    program = "import engine, os, private; print(os.environ['TOOLKIT'], '/toolkit' in os.environ['PATH'])"
    starts = [["/opt/reprise/entrypoint", "python", "-c", program]]
    starts += [["/bin/bash", flags, f'{built.python} -c "{program}"'] for flags in ("-c", "-lc")]
    assert [site.run(*inside, *start) for start in starts] == ["on True"] * 3
    assert "deb.debian.org:80/debian" in site.run(*inside, "cat", "/etc/apt/sources.list")
