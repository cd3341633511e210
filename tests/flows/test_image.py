import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.images.fixtures import write_patch
from tests.engines.images.site import stand_in_site


@pytest.fixture
def site(tmp_path, monkeypatch):
    with stand_in_site(tmp_path / "it's $HOME é", monkeypatch) as site:
        monkeypatch.setenv("REPRISE_HOME", str(site.folder / "workspace"))
        yield site


def image(site, *arguments):
    command = [Path(sys.executable).with_name("reprise"), "image", *arguments]
    return subprocess.run(command, cwd=site.folder.parent, capture_output=True, text=True, timeout=120)


def test_render_needs_no_device_tool_or_site_file(site):
    ended = image(site, "render", "qwen3-4b-dapo", "pool.accelerator=npu", "image.platform=aarch64")
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.startswith("FROM --platform=linux/arm64 quay.io/ascend/cann:9.0.0-a3")
    assert not (site.folder / "workspace").exists()


def test_build_without_a_repository_keeps_the_image_here_and_takes_patches_from_the_recipes_folder(site):
    site.install("buildah")
    patch = write_patch(site.folder / "my fix.patch", "sglang", "a", "é")
    recipe = site.folder / "recipe.yaml"
    recipe.write_text("extends: demo\nimage: {patches: [{package: sglang, file: my fix.patch}]}")
    first, second = (json.loads(image(site, "build", recipe, "--json").stdout) for _ in range(2))
    assert (first["built"], second["built"], len(site.calls())) == (True, False, 1)
    assert first["image"] == second["image"] == f"localhost/reprise:{first['tag']}"
    assert (site.built / "context" / "Containerfile").read_text() == first["text"]
    assert (site.built / "context" / "patches" / "0.patch").read_bytes() == patch.read_bytes()


def test_a_prebuilt_image_is_not_built(site):
    ended = image(site, "build", "demo", "image.prebuilt=registry.example/engines:1")
    assert (ended.returncode, ended.stdout) == (2, "")
    assert "image.prebuilt=null" in ended.stderr


def test_a_phase_can_choose_the_engines(site):
    def digest(*overrides):
        return json.loads(image(site, "render", "qwen3-4b-dapo", *overrides, "--json").stdout)["digest"]

    assert digest("phases=[{name: rl, rollout: {backend: vllm}}]") == digest("rollout.backend=vllm") != digest()
