"""Placement on a real Ray cluster whose nodes declare NPUs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.local import LocalPool
from tests.engine_pytest import ROOT, engine_python
from tests.watching import eventually

pytestmark = pytest.mark.slow

# The head has the most devices, but of another type. Two-digit ids sort otherwise as text.
NODES = [("old", "0,1,2,3,4,5"), ("new", "9,10,11"), ("new", "6,7,8")]


class MixedPool(LocalPool):
    def _start_node(self, number, *flags):
        kind, devices = NODES[number]
        self._demand = replace(self._demand, per_node=devices.count(",") + 1, device_type=kind)
        return super()._start_node(number, *flags)

    def _share_of_devices(self, node):
        return {"ASCEND_RT_VISIBLE_DEVICES": NODES[node][1]}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder, npu = tmp_path_factory.mktemp("placement"), find_accelerator("npu")
    npu.local_devices = lambda needed: needed
    pool, log = MixedPool(folder, engine_python(), npu, devices=12, nodes=3), folder / "job.log"
    with pool.running() as api:
        pool.submit("job", [str(Path(__file__).with_name("placing.py"))], ROOT / "src", log)
        eventually(lambda: api.status("job").ended)
        assert api.status("job").status == "SUCCEEDED", log.read_text()
    return json.loads(next(line for line in log.read_text().splitlines() if line.startswith('{"ranks"')))


def test_ranks_are_in_order_of_node_and_device_and_no_tensor_group_spans_nodes(found):
    nodes, devices = zip(*found["ranks"], strict=True)
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
    assert sorted([devices[:2], devices[2:]]) == [("6", "7"), ("9", "10")]


def test_a_rank_sees_its_nodes_chips_and_picks_its_own(found):
    assert found["ordinals"] == [0, 1, 0, 1]


def test_only_nodes_of_the_type_are_used_and_rank_0s_is_the_master(found):
    assert {found["types"][node] for node, *_ in [*found["ranks"], found["replica"]]} == {"new"}
    assert (found["master"], found["backend"]) == (found["ranks"][0][0], "hccl")


def test_a_replica_gets_a_chip_that_no_rank_has(found):
    _, (device,), visible = found["replica"]
    assert device == visible
    assert device in ("8", "11")


def test_a_group_that_no_node_can_hold_is_refused_with_what_there_is(found):
    assert "groups of [4] NPU of type new, each on one node. Its nodes of type new have [3, 3]" in found["refusal"]
