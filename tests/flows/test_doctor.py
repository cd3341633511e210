import os

import pytest

from reprise.flows.cli import _execute
from tests.engine_pytest import IMAGES, engine_python
from tests.engines.accelerators.vendor_tools import IDLE, TWO_910C_CARDS, install_tool, npu_table, printing
from tests.watching import descendants


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    for name in [name for name in os.environ if "VISIBLE_DEVICES" in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("REPRISE_HOME", str(folder := tmp_path / "it's $HOME é"))
    folder.mkdir()
    return folder


@pytest.fixture
def tools(workspace, tmp_path, monkeypatch):
    """The machine has no engine environment, and no vendor's tool but those that the test installs here."""
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))
    return tmp_path / "tools"


def named(result, state):
    return {check["name"] for check in result["checks"] if check["state"] == state}


@pytest.mark.slow
def test_with_an_environment_the_collectives_run_over_gloo(workspace):
    engine_python()
    (workspace / "images").symlink_to(IMAGES)
    before = set(descendants())
    outcome = _execute(["doctor", "pool.accelerator=cpu"])
    assert outcome.exit_code == 0, outcome.problem
    result = outcome.data
    assert [device["healthy"] for device in result["devices"]] == [True]
    assert named(result, "passed") >= {"versions", "workspace", "disk", "generator", "attention", *result["bandwidth"]}
    assert named(result, "skipped") == {"all-gather (uneven sizes)"}
    assert [check["rank"] for check in result["checks"] if check["name"] == "all-to-all"] == [0, 1]
    assert len(result["bandwidth"]) == 7 and min(result["bandwidth"].values()) > 0
    assert set(descendants()) <= before and not list((workspace / "logs").iterdir())


def test_without_an_environment_nothing_is_built(tools, workspace):
    result = _execute(["doctor"]).data
    assert (result["state"], result["accelerator"]) == ("completed", "cpu")
    assert named(result, "skipped") == {"versions", "collectives", "generator", "attention"}
    assert not [path for path in workspace.glob("images/*") if path.is_dir()]


def test_a_kuberay_pool_is_left_to_its_run_and_the_way_to_it_is_tried(tools, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tools / "absent"))
    outcome = _execute(["doctor", "demo", "pool.kind=kuberay"])
    assert "a `kuberay` pool exists only during a run" in outcome.text
    assert outcome.exit_code == 1 and "kuberay pool: There is no kubeconfig" in outcome.problem


def test_the_machines_own_devices_are_found_and_a_bad_one_fails(tools):
    table = npu_table((0, "0", "910B3", "OK", IDLE), (1, "0", "910B3", "Alarm", IDLE))
    install_tool(tools, "npu-smi", printing(table))
    outcome = _execute(["doctor"])
    assert (outcome.exit_code, outcome.data["accelerator"]) == (1, "npu")
    devices = [[device[key] for key in ("id", "name", "memory_gib", "healthy")] for device in outcome.data["devices"]]
    assert devices == [["0", "910B3", 64, True], ["1", "910B3", 64, False]]
    assert "1 check(s) failed" in outcome.problem and "1 (910B3) is not healthy" in outcome.problem


def test_a_broken_driver_is_a_failure_and_not_a_cpu(tools):
    install_tool(tools, "npu-smi", "echo 'dcmi module initialize failed'; exit 187")
    outcome = _execute(["doctor"])
    assert outcome.exit_code == 1
    assert "Accelerator: npu" in outcome.text and "dcmi module initialize failed" in outcome.text


def test_a_recipe_that_needs_more_devices_than_are_visible_is_refused(tools, monkeypatch):
    install_tool(tools, "npu-smi", printing(TWO_910C_CARDS))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,3")
    outcome = _execute(["doctor", "qwen3-4b-dapo"])
    assert outcome.exit_code == 2 and "needs 8 devices, but ASCEND_RT_VISIBLE_DEVICES=2,3 leaves 2" in outcome.problem
    assert "3: Ascend910 (910c), 64.0 GiB with 61.0 free, healthy" in outcome.text


@pytest.mark.parametrize(
    ("word", "message"),
    [("pool.accelerator=npu", "looked for `npu-smi` on PATH"), ("train.steps=3", "no effect without a recipe")],
)
def test_bad_input(tools, word, message):
    outcome = _execute(["doctor", word])
    assert outcome.exit_code == 2 and message in outcome.problem
