import os

import pytest

from tests.engine_pytest import engine_python
from tests.engines.accelerators.vendor_tools import IDLE, TWO_910C_CARDS, install_tool, npu_table, printing
from tests.flows.user import User
from tests.watching import descendants


@pytest.fixture
def user(tmp_path):
    """On a machine whose only vendors' tools are those that the test installs."""
    user = User(tmp_path, tmp_path / "model")
    user.environment = {name: value for name, value in user.environment.items() if "VISIBLE_DEVICES" not in name}
    user.environment["PATH"] = str(tmp_path / "tools")
    return user


@pytest.fixture
def newcomer(user):
    (user.workspace / "images").unlink()
    return user


def with_chips(user, script):
    install_tool(user.root / "tools", "npu-smi", script)


def named(result, state):
    return {check["name"] for check in result["checks"] if check["state"] == state}


@pytest.mark.slow
def test_with_an_environment_the_collectives_run_over_gloo(user):
    engine_python()
    before = set(descendants())
    ended = user.reprise("doctor", "pool.accelerator=cpu", "--json", PATH=os.environ["PATH"])
    assert ended.code == 0, ended.err
    result = ended.json
    assert [device["healthy"] for device in result["devices"]] == [True]
    assert named(result, "passed") >= {"versions", "workspace", "disk", *result["bandwidth"]}
    assert named(result, "skipped") == {"all-gather (uneven sizes)"}
    assert [check["rank"] for check in result["checks"] if check["name"] == "all-to-all"] == [0, 1]
    assert len(result["bandwidth"]) == 7 and min(result["bandwidth"].values()) > 0
    assert set(descendants()) <= before and not list((user.workspace / "logs").iterdir())


def test_without_an_environment_nothing_is_built(newcomer):
    result = newcomer.succeeds("doctor")
    assert (result["accelerator"], named(result, "skipped")) == ("cpu", {"versions", "collectives"})
    assert not [path for path in newcomer.workspace.glob("images/*") if path.is_dir()]


def test_the_machines_own_devices_are_found_and_a_bad_one_fails(newcomer):
    with_chips(newcomer, printing(npu_table((0, "0", "910B3", "OK", IDLE), (1, "0", "910B3", "Alarm", IDLE))))
    ended = newcomer.reprise("doctor", "--json")
    assert (ended.code, ended.json["accelerator"]) == (1, "npu")
    devices = [[device[key] for key in ("id", "name", "memory_gib", "healthy")] for device in ended.json["devices"]]
    assert devices == [["0", "910B3", 64, True], ["1", "910B3", 64, False]]
    assert "1 check(s) failed" in ended.err and "1 (910B3) is not healthy" in ended.err


def test_a_broken_driver_is_a_failure_and_not_a_cpu(newcomer):
    with_chips(newcomer, "echo 'dcmi module initialize failed'; exit 187")
    ended = newcomer.reprise("doctor")
    assert ended.code == 1 and "Accelerator: npu" in ended.out and "dcmi module initialize failed" in ended.out


def test_a_recipe_that_needs_more_devices_than_are_visible_is_refused(newcomer):
    with_chips(newcomer, printing(TWO_910C_CARDS))
    ended = newcomer.reprise("doctor", "qwen3-4b-dapo", ASCEND_RT_VISIBLE_DEVICES="2,3")
    assert ended.code == 2 and "needs 8 devices, but ASCEND_RT_VISIBLE_DEVICES=2,3 leaves 2" in ended.err
    assert "3: Ascend910 (910c), 64.0 GiB with 61.0 free, healthy" in ended.out


@pytest.mark.parametrize(
    ("word", "message"),
    [("pool.accelerator=npu", "looked for `npu-smi` on PATH"), ("train.steps=3", "no effect without a recipe")],
)
def test_bad_input(newcomer, word, message):
    ended = newcomer.reprise("doctor", word)
    assert ended.code == 2 and message in ended.err
