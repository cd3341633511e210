import pytest

from reprise.flows.cli import _execute
from tests.engines.images.fixtures import write_patch
from tests.engines.images.site import stand_in_site


@pytest.fixture
def site(tmp_path, monkeypatch):
    with stand_in_site(tmp_path / "it's $HOME é", monkeypatch) as site:
        monkeypatch.setenv("REPRISE_HOME", str(site.folder / "workspace"))
        yield site


def image(*arguments):
    return _execute(["image", *map(str, arguments)])


def test_render_needs_no_device_tool_or_site_file(site):
    outcome = image("render", "qwen3-4b-dapo", "pool.accelerator=npu", "image.platform=aarch64")
    assert outcome.exit_code == 0, outcome.problem
    assert outcome.text.startswith("FROM --platform=linux/arm64 quay.io/ascend/cann:9.0.0-a3")
    assert not (site.folder / "workspace").exists()


def test_build_without_a_repository_keeps_the_image_here_and_takes_patches_from_the_recipes_folder(site):
    site.install("buildah")
    patch = write_patch(site.folder / "my fix.patch", "sglang", "a", "é")
    recipe = site.folder / "recipe.yaml"
    recipe.write_text("extends: demo\nimage: {patches: [{package: sglang, file: my fix.patch}]}")
    first, second = (image("build", recipe).data for _ in range(2))
    assert (first["built"], second["built"], len(site.calls())) == (True, False, 1)
    assert first["image"] == second["image"] == f"localhost/reprise:{first['tag']}"
    assert (site.built / "context" / "Containerfile").read_text() == first["text"]
    assert (site.built / "context" / "patches" / "0.patch").read_bytes() == patch.read_bytes()


def test_a_prebuilt_image_is_not_built(site):
    outcome = image("build", "demo", "image.prebuilt=registry.example/engines:1")
    assert (outcome.exit_code, outcome.text) == (2, "")
    assert "image.prebuilt=null" in outcome.problem


def test_a_phase_can_choose_the_engines(site):
    def digest(*overrides):
        return image("render", "qwen3-4b-dapo", *overrides).data["digest"]

    assert digest("phases=[{name: rl, rollout: {backend: vllm}}]") == digest("rollout.backend=vllm") != digest()
