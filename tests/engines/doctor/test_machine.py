from dataclasses import replace

import pytest

from reprise.artifacts.formats.doctor import KnownGood
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.devices import Device
from reprise.engines.accelerators.vendor_tools import DegradedDevice
from reprise.engines.doctor import machine, storage

CHIP = Device("2", "Ascend910", 64, 61, model="910c")
GPU = Device("0", "NVIDIA H100", 79.6, 79, model="h100")


def only(checks):
    (check,) = checks
    return f"{check.state}: {check.detail}"


@pytest.mark.parametrize(
    ("accelerator", "device", "wanted", "expected"),
    [
        ("npu", CHIP, None, "passed"),
        ("npu", replace(CHIP, problem="Alarm"), None, r"failed: 2 (Ascend910) is not healthy: Alarm"),
        ("npu", DegradedDevice("2", "x", 64, 61, "Warning", "910c"), None, "warning: 2 (x) is not healthy"),
        ("npu", replace(CHIP, model="910b"), None, "failed: 2 (Ascend910) is a 910b, but the engines are for a 910c"),
        ("npu", replace(CHIP, model=None), None, "warning: 2 (Ascend910) is none of the models"),
        ("npu", Device("2", "910B4", 32, 31, model="910b"), "910b", "warning: 2 (910B4) has 32 GiB"),
        ("npu", replace(CHIP, free_gib=40), None, "warning: 2 (Ascend910) has only 40.0 of 64.0 GiB free"),
        ("npu", replace(CHIP, free_gib=2), None, "failed: 2 (Ascend910) has only 2.0 of"),
        ("cuda", GPU, None, "passed"),
        ("cuda", GPU, "a100-80g", "warning: 0 (NVIDIA H100) is a h100, but `pool.device` is a100-80g"),
    ],
)
def test_what_fails_a_device_and_what_only_warns(accelerator, device, wanted, expected):
    assert only(machine.check_device(device, find_accelerator(accelerator), wanted)).startswith(expected)


@pytest.mark.parametrize(
    ("installed", "exact", "image", "expected"),
    [
        ("2.8.0+cpu", True, "abc", "passed"),
        ("2.9.0", True, "abc", "failed: torch is 2.9.0, and the known-good set has 2.8.0"),
        ("2.9.0", False, "abc", "warning: torch is 2.9.0"),
        (None, False, "abc", "failed: torch is not installed"),
        ("2.8.0", False, "other", "warning: the image was built for the settings other"),
    ],
)
def test_what_fails_a_version_and_what_only_warns(monkeypatch, installed, exact, image, expected):
    monkeypatch.setenv("REPRISE_IMAGE", image)
    known_good = KnownGood(versions={"torch": "2.8.0"}, digest="abc", exact=exact)
    assert only(machine.check_versions({"torch": installed}, known_good)).startswith(expected)


@pytest.mark.parametrize(("free", "state"), [(10**7, "failed"), (5 * 10**8, "warning"), (10**10, "passed")])
def test_a_full_disk_is_found(tmp_path, monkeypatch, free, state):
    monkeypatch.setattr(machine, "free_bytes", lambda folder: free if folder == tmp_path else 10**10)
    checks = machine.check_host(tmp_path, find_accelerator("cpu"))
    assert [check.state for check in checks if check.name == "disk"] == [state, "passed"]


def test_a_node_whose_writes_do_not_reach_the_flow_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "WAIT_SECONDS", 0)
    storage.write_token(tmp_path, "new")
    assert storage.echo_token(tmp_path, "new", tmp_path / "a").state == "passed"
    (tmp_path / "b").write_text("old")
    checks = storage.check_replies({name: tmp_path / name for name in "abc"}, "new")
    assert [check.node for check in checks if check.state == "failed"] == ["b", "c"]


def test_a_half_copied_model_is_found(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"1234")
    listed = storage.list_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"12")
    assert "has 2 bytes, and the flow's 4" in storage.check_model(listed).detail
