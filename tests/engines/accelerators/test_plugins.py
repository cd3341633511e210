"""An accelerator of another package that has only the required members, and imports only public names."""

import sys

import pytest
import yaml

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators import find_accelerator
from reprise.flows.cli import _execute

PLUGIN = """
from pathlib import Path

from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.devices import Device, DeviceModel

class Minimal(Accelerator):
    name = "minimal"
    models = {"m1": DeviceModel(Path(__file__).with_name("m1.yaml"), memory_gib=48)}
    torch_device = "xpu"
    ray_resource = "GPU"
    collective_backend = "xccl"
    visible_devices_variable = "MINIMAL_VISIBLE_DEVICES"

    def detect(self):
        return [Device("0", "Minimal M1", 48, 47, model="m1")]

    def fastest_precision(self):
        return "bfloat16"

class WithoutMethods(Accelerator):
    pass

class WithoutAttributes(Accelerator):
    name = torch_device = ray_resource = "some"
    detect = fastest_precision = print
"""
SPEC = {
    "pythons": ["3.11"],
    "torch": "torch==2.9.0",
    "resolved": ["ray==2.61.0"],
    "imports": ["torch"],
    "known_good": ["torch", "ray"],
    "container": {"base": "registry.invalid/m1:1"},
}


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    (tmp_path / "minimal_plugin.py").write_text(PLUGIN)
    (tmp_path / "m1.yaml").write_text(yaml.safe_dump(SPEC))
    (info := tmp_path / "minimal_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: minimal-plugin\nVersion: 1\n")
    classes = {"minimal": "Minimal", "a": "WithoutMethods", "b": "WithoutAttributes"}
    lines = [f"{name} = minimal_plugin:{each}\n" for name, each in classes.items()]
    (info / "entry_points.txt").write_text("".join(["[reprise.accelerators]\n", *lines]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))
    yield
    sys.modules.pop("minimal_plugin", None)


def test_it_gets_an_image_a_cluster_and_health_checks():
    image = _execute(["image", "render", "demo", "pool.accelerator=minimal"]).text
    assert "registry.invalid/m1:1" in image and "torch==2.9.0" in image

    cluster = next(yaml.safe_load_all(_execute(["pool", "render", "demo", "pool.accelerator=minimal"]).text))
    assert cluster["spec"]["workerGroupSpecs"][0]["rayStartParams"]["num-gpus"] == "2"

    report = _execute(["doctor", "pool.accelerator=minimal"]).data
    assert (report["state"], [device["name"] for device in report["devices"]]) == ("completed", ["Minimal M1"])


def test_the_defaults_start_sglang_on_its_device_and_name_the_way_to_colocate():
    minimal = find_accelerator("minimal")
    assert minimal.sglang_flags(releases_memory=True) == ["--device=xpu", "--enable-memory-saver"]
    with pytest.raises(InputError, match=r"set rollout\.sync=disk"):
        minimal.require_ipc()


@pytest.mark.parametrize(("name", "missing"), [("a", "detect, fastest_precision"), ("b", "models, collective_backend")])
def test_what_a_plugin_lacks_is_named(name, missing):
    with pytest.raises(InputError, match=rf"Give minimal_plugin:Without\w+ its {missing}\."):
        find_accelerator(name)
