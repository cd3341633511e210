import httpx
import pytest

from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.local import LocalPool
from tests.engine_pytest import engine_python
from tests.watching import descendants, eventually, listening_addresses

pytestmark = pytest.mark.integration

# Ray's Python processes load this at start. It notes each address that one looks up or connects to,
# and lets none but loopback through.
WATCHER = """
import sys

def watch(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    with open({notes!r}, "a") as notes:
        print(host, file=notes)
    if host not in ("127.0.0.1", "localhost"):
        raise OSError("not loopback")

sys.addaudithook(watch)
"""


def test_a_real_cluster_is_private_runs_a_job_and_leaves_nothing(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WATCHER.format(notes=str(tmp_path / "addresses")))
    python = tmp_path / "bin/python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{engine_python()}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "hunter2")
    before, log, text = set(descendants()), tmp_path / "it's a log", "$(echo x) 'é' \"; exit 1"
    script = "import os, sys; print(sys.argv[1], os.environ.get('MLFLOW_TRACKING_PASSWORD'))"

    pool = LocalPool(tmp_path / "pool", python, find_accelerator("cpu"), devices=2, nodes=2)
    with pool.running() as api:
        pool.submit("job", ["-c", script, text], tmp_path, log)
        eventually(lambda: api.status("job").ended)
        assert (api.status("job").status, api.status("other")) == ("SUCCEEDED", None)
        assert httpx.get(f"{api.address}/api/jobs/", trust_env=False).status_code == 401
        assert len(api.live_nodes()) == len([each for each in descendants() if each.name() == "raylet"]) == 2
        assert listening_addresses(set(descendants()) - before) == {"127.0.0.1"}

    assert set(descendants()) <= before
    assert log.read_text() == f"{text} None\n"
    assert set((tmp_path / "addresses").read_text().split()) - {"localhost"} == {"127.0.0.1"}
