"""Every set's lock, against the package index."""

import os
import shutil
import subprocess

import pytest
from uv import find_uv_bin

from reprise.artifacts.recipe.sections.image import Image
from reprise.engines.accelerators.devices import SPECS
from reprise.engines.images.sources import uv_environment
from reprise.engines.images.spec import environment_spec
from tests.engines.images.version_sets import SETS

pytestmark = pytest.mark.integration
SPECS_OF_SETS = {name: environment_spec(pool, Image(), *pair) for name, (pool, pair) in SETS.items()}
DISTINCT = {spec.pinned: name for name, spec in SPECS_OF_SETS.items()}.values()
# As a user without a folder of wheels has them.
VARIABLES = {name: value for name, value in uv_environment(os.environ).items() if name != "UV_FIND_LINKS"}


def test_each_lock_is_what_its_requirements_resolve_to(tmp_path):
    shutil.copytree(SPECS, tmp_path, dirs_exist_ok=True)
    subprocess.run(["bash", tmp_path / "lock.sh", find_uv_bin()], check=True, env=VARIABLES)
    assert [file.name for file in SPECS.glob("*.txt") if file.read_text() != (tmp_path / file.name).read_text()] == []


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
@pytest.mark.parametrize("name", DISTINCT)
def test_each_pin_has_a_wheel(name, processor):
    spec = SPECS_OF_SETS[name]
    if name.startswith("cuda") and processor == "aarch64":
        pytest.skip("Transformer Engine 2.16.1 has no wheel for it")
    assert len(spec.pinned) > 100
    target = [f"--python-version={spec.pythons[-1]}", f"--python-platform={processor}-manylinux_2_39"]
    command = [find_uv_bin(), "pip", "compile", "--quiet", "--no-deps", "--only-binary=:all:", *target, "-"]
    ended = subprocess.run(command, input="\n".join(spec.pinned), text=True, capture_output=True, env=VARIABLES)
    assert ended.returncode == 0, ended.stderr
