"""Reprise as users install it, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from reprise.engines.images.sources import uv_environment
from tests.engine_pytest import ROOT
from tests.flows.user import User

SHORT = [
    "model.path=model",
    "reward={name: format, pattern: '[1-4]'}",  # a random model must earn it now and then
    "phases.0.train.steps=4",
    "train.steps=2",
    "eval.sets.0.limit=8",
    "eval.max_new_tokens=24",
]


def uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True, env=uv_environment(os.environ))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source distribution, from a copy that has no earlier build's files."""
    folder = tmp_path_factory.mktemp("build")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    uv("build", "--python", sys.executable, "--out-dir", folder, folder / "source")
    return next(folder.glob("*.whl"))


@pytest.mark.integration
def test_the_wheel_has_one_package_with_all_its_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        assert archive.read("reprise/flows/prefect.yaml") == (ROOT / "prefect.yaml").read_bytes()
    sources = {
        f"reprise/{path.relative_to(ROOT)}"
        for package in ("flows", "tasks", "engines", "artifacts")
        for path in (ROOT / package).rglob("*")
        if path.suffix in (".py", ".yaml", ".txt", ".html", ".js", ".json", ".jinja")
    }
    assert names == sources | {"reprise/__init__.py", "reprise/py.typed"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_and_the_deployment_run_in_a_users_own_folder(source, wheel, tiny_models, tmp_path):
    programs = tmp_path / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    requirement = wheel if source == "wheel" else f"git+file://{ROOT}"
    uv("pip", "install", "--compile-bytecode", "--python", programs / "python", requirement)
    user = User(tmp_path, tiny_models / "llama", programs)

    assert user.succeeds("run", "demo", *SHORT)["state"] == "completed"
    with user.servers():
        assert user.ending_of(user.start_deployment(user.urls["deployment"], overrides=SHORT)) == "Completed"
    assert [run["state"] for run in user.succeeds("status")["runs"]] == ["completed"] * 2
