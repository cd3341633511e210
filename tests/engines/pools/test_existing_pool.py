"""Against a real Ray cluster that somebody else has started, and has a job on."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from reprise.artifacts.errors import EngineError, InputError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.devices import DEVICE_TYPE_LABEL
from reprise.engines.pools.base import Demand
from reprise.engines.pools.existing import ExistingPool
from reprise.engines.pools.jobs_api import JobsApi, Node
from reprise.engines.pools.local import LocalPool
from reprise.engines.pools.remote import Logger
from reprise.engines.system.processes import reserved_ports
from reprise.flows.cli import _execute
from tests.engine_pytest import engine_python
from tests.engines.pools.sites import AWKWARD, UNTIL_TOLD, new_run, report_of


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    theirs = LocalPool(folder, engine_python(), find_accelerator("cpu"), devices=4, device_type="fast")
    with theirs.running() as api:
        theirs.submit("theirs", ["-c", UNTIL_TOLD, str(folder / "never")], folder, folder / "log")
        yield SimpleNamespace(api=api, token_file=folder / "token")


def existing(workspace, address, *overrides, python=None):
    run = new_run(workspace, "abc123", "pool.kind=existing", f"pool.address={address}", *overrides)
    return ExistingPool(run, python or engine_python(), Logger(print, pytest.fail))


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


def test_down_stops_the_job_of_a_flow_that_crashed_and_no_other(cluster, workspace):
    pool = existing(workspace, cluster.api.address, f"pool.token_file={cluster.token_file}")
    with pool.running():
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
    pool._awaited = pool.lease.path.unlink  # so the head no longer sees what the flow has made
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


def test_a_question_outlasts_an_outage_of_the_gateway():
    answers = [(503, b"down"), (200, b'{"status": "RUNNING"}')]

    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            code, body = answers.pop(0)
            self.send_response(code)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        api = JobsApi(f"http://127.0.0.1:{server.server_port}", None)
        api.patience = 60
        assert (api.status("job").status, answers) == ("RUNNING", [])
        server.shutdown()


@pytest.mark.parametrize(
    ("counts", "is_full"), [([8, 8], True), ([16], True), ([0, 9, 8], True), ([8, 4, 4], False), ([15], False)], ids=str
)
def test_each_nodes_share_must_be_on_one_node(counts, is_full):
    nodes = [Node({"NPU": count, "CPU": 64}, {DEVICE_TYPE_LABEL: "any"}) for count in counts]
    assert (Demand(find_accelerator("npu"), per_node=8, nodes=2).shortage(nodes) is None) == is_full
