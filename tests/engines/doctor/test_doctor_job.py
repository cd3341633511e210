"""The doctor's job on a real pool of two nodes, of which the second has faults."""

import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from reprise.artifacts.formats.doctor import Report
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.engines.accelerators import find_accelerator
from reprise.engines.doctor.client import doctor_job, run_doctor
from reprise.engines.pools.local import LocalPool
from reprise.flows.recipe_files import read_recipe
from tests.engine_pytest import ROOT, engine_python

pytestmark = pytest.mark.integration

# One path, which is another folder for a process that works elsewhere.
MOUNT = Path("/proc/self/cwd")
FAULTS = ("Lying", "Freezing", "Unstartable")


def distribution(folder, name, version, entry_points=""):
    (info := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    (folder / "reprise").symlink_to(ROOT / "src/reprise")
    shutil.copy(Path(__file__).with_name("faulty.py"), folder)
    added = "".join(f"{name} = faulty:{name}\n" for name in FAULTS)
    distribution(folder, "faulty", "1", f"[reprise.accelerators]\n{added}")
    distribution(folder / "own disk", "sglang", "0.1")
    (folder / "shared disk/model").mkdir(parents=True)
    (folder / "shared disk/model/config.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def checked(code):
    pool = LocalPool(code / "pool", engine_python(), find_accelerator("cpu"), devices=2, nodes=2)

    def run(fault, seconds=300, model=None, **changes):
        attempt = Attempt(code / f"it's $A é {fault}")
        job = doctor_job(read_recipe("demo", [], Path.cwd()), 2, model, attempt, code)
        job = job.model_copy(update={"pool": Pool(accelerator=fault, timeout_seconds=seconds), **changes})
        report = run_doctor(job, attempt, api, fault, partial(pool.submit_attempt, code))
        assert Report.read(attempt.folder / "report.json") == report
        return report

    with pool.running() as api:
        yield run


def test_each_fault_is_found_and_laid_at_its_node_and_rank(checked, code, monkeypatch):
    monkeypatch.chdir(code / "shared disk")
    report = checked("Lying", model=MOUNT / "model", shared=MOUNT / "shared")

    first, second = (device.node for device in report.devices)
    assert first != second
    assert {check.node for check in report.checks if check.state == "failed"} == {second}
    version, workspace, model, disagreement, all_reduce = (
        finding.replace(second, "B").replace(first, "A") for finding in report.findings("failed")
    )
    assert version.startswith("versions on node B, rank 1: sglang is 0.1, and the known-good set has ")
    assert re.fullmatch(r"versions on node B: sglang is 0.1, but \S+ on node A.", disagreement)
    assert workspace.startswith("workspace on node B, rank 1: it does not see what the flow wrote")
    assert model.startswith(f"model on node B, rank 1: it cannot read {MOUNT}/model/config.json")
    assert all_reduce.startswith("all-reduce on node B, rank 1: in int8, 1 of 2018 values of the sum are wrong")
    assert list(report.replies) == [first]


@pytest.mark.slow
def test_a_rank_that_hangs_is_named(checked):
    report = checked("Freezing", seconds=15)
    (silent,) = [check for check in report.checks if "did not reply" in check.detail]
    assert (silent.name, silent.state, silent.node, silent.rank) == ("broadcast", "failed", report.devices[1].node, 1)


@pytest.mark.slow
def test_a_node_whose_worker_cannot_start_is_named(checked):
    (failure,) = checked("Unstartable").findings("failed")
    assert re.match(r"start on node .*id \w{8}\): .*No module named 'reprise'.*sees the workspace", failure)
