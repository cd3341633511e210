"""Against a real Ray cluster that somebody else has started, and has a job on."""

import json
from pathlib import Path
from threading import Timer
from types import SimpleNamespace

import pytest

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.formats.outputs import Environment
from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.backends import open_pool
from reprise.engines.pools.base import Logger
from reprise.engines.pools.local import LocalPool
from reprise.engines.system.processes import reserved_ports
from reprise.flows.cli import _execute
from tests.company import FAULTS
from tests.engine_pytest import engine_python
from tests.engines.pools.sites import AWKWARD, UNTIL_TOLD, new_run, report_of

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    theirs = LocalPool(folder, engine_python(), find_accelerator("cpu"), devices=4, device_type="fast")
    with theirs.running() as api:
        theirs.submit("theirs", ["-c", UNTIL_TOLD, str(folder / "never")], folder, folder / "log")
        yield SimpleNamespace(api=api, token_file=folder / "token")


def existing(workspace, address, *overrides, python=None):
    run = new_run(workspace, "abc123", "pool.kind=existing", f"pool.address={address}", *overrides)
    environment = Environment(digest="", python=python or engine_python(), built=False)
    return open_pool(run, workspace, environment, Logger(print, pytest.fail))


def test_a_run_gets_its_settings_as_they_are_and_stops_only_its_own_jobs(cluster, workspace):
    python = workspace / "environment" / "bin" / "python"
    python.parents[1].symlink_to(engine_python().parents[1])
    settings = [f"pool.token_file={cluster.token_file}", "pool.device_type=fast", "pool.network_interface=lo"]
    settings.append("pool.environment=" + json.dumps({"TEXT": AWKWARD, "OWN": "the recipe's", "PYTHONPATH": "/x"}))
    pool = existing(workspace, cluster.api.address, *settings, python=python)
    with pytest.raises(KeyboardInterrupt), pool.running() as api:
        pool.submit("ours", ["-c", UNTIL_TOLD, "never"], workspace, workspace / "log")
        report = report_of(pool, api, workspace, {"num_cpus": 1})
        assert api.live_jobs() == ["ours"]
        raise KeyboardInterrupt

    for process in report.values():
        given = [process["variables"][name] for name in ("TEXT", "OWN", "PYTHONPATH")]
        assert given == [AWKWARD, "the recipe's", f"{workspace}/code:/x"]
    assert (cluster.api.live_jobs(), cluster.api.status("ours").status) == (["theirs"], "STOPPED")
    stored = [file.read_text() for file in (workspace / "runs").rglob("*") if file.is_file()]
    assert stored and not any(cluster.token_file.read_text() in text for text in stored)


def test_each_job_runs_once_though_a_fifth_of_the_requests_fail(cluster, workspace, company):
    company.failing, tally = 0.2, workspace / "tally"
    pool = existing(workspace, company.publish("ray", cluster.api.address), f"pool.token_file={cluster.token_file}")
    with pool.running() as api:
        for number, company.faults in enumerate([FAULTS, ["reply lost"]]):
            company.failing = number or 0.2
            Timer(0.5, setattr, [company, "failing", 0.2]).start()
            pool.submit(
                f"once-{number}", ["-c", f"print(1, file=open({str(tally)!r}, 'a'))"], workspace, tally.parent / "log"
            )
            assert api.wait(f"once-{number}", 120).status == "SUCCEEDED"
    assert (tally.read_text(), cluster.api.live_jobs()) == ("1\n1\n", ["theirs"])


def test_down_stops_the_job_of_a_flow_that_crashed_and_no_other(cluster, workspace):
    pool = existing(workspace, cluster.api.address, f"pool.token_file={cluster.token_file}")
    with pool.lease.held():
        pool._acquire()
        pool.submit("orphan", ["-c", UNTIL_TOLD, "never"], workspace, workspace / "log")
        # Nothing holds the run's own lock, as after kill -9.
        assert _execute(["down"]).data == {"stopped": True}
        assert cluster.api.live_jobs() == ["theirs"]


def test_devices_of_another_type_do_not_fill_it(cluster, workspace, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token_file.read_text() + "\n")
    pool = existing(workspace, cluster.api.address, "pool.device_type=slow", "pool.timeout_seconds=1")
    with pytest.raises(EngineError, match=r"not fill in 1 s.*CPU of type slow.*have none.*of: fast"), pool.running():
        pass
    assert cluster.api.live_jobs() == ["theirs"]


def test_a_head_without_the_engines_or_the_workspace_is_named(cluster, workspace):
    pool = existing(workspace, cluster.api.address, f"pool.token_file={cluster.token_file}", python=Path("/no/python"))
    with pytest.raises(InputError, match="head has no /no/python"), pool.running():
        pass
    pool._waiting_for = pool.lease.path.unlink  # so the head no longer sees what the flow has made
    with pytest.raises(InputError, match=r"head cannot write to .*REPRISE_HOME"), pool.running():
        pass


@pytest.mark.parametrize(("token", "message"), [("", "HTTP 401"), ("hunter2", "HTTP 403"), ("hunter2\nx", "one word")])
def test_a_wrong_token_is_bad_input_and_is_not_shown(cluster, workspace, monkeypatch, token, message):
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    with pytest.raises(InputError, match=message) as refusal, existing(workspace, cluster.api.address).running():
        pass
    assert "RAY_AUTH_TOKEN" in str(refusal.value) and "hunter2" not in str(refusal.value)


def test_an_address_at_which_nothing_listens_is_named(workspace):
    with reserved_ports(1) as (port,):
        pool = existing(workspace, f"http://127.0.0.1:{port}", "pool.timeout_seconds=1")
        with pytest.raises(EngineError, match=f"{port} does not answer.*`pool.address`"), pool.running():
            pass
