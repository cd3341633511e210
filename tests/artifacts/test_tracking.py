"""The tracker, against a real MLflow server."""

import time

import pytest

from reprise.artifacts.tracking import TrackedRun, Tracker
from reprise.artifacts.workspace import Workspace
from reprise.flows.services import MLFLOW, PREFECT, Services
from tests.watching import free_ports


def test_the_record_catches_up_after_an_outage_with_legal_names_and_no_doubles(tmp_path, monkeypatch):
    port, prefect_port = free_ports(2)
    monkeypatch.setenv(MLFLOW.port_variable, str(port))
    monkeypatch.setenv(PREFECT.port_variable, str(prefect_port))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    warnings, now = [], time.time()
    tracker = Tracker(f"http://127.0.0.1:{port}", warnings.append)
    run = TrackedRun(tracker, "run", "run")

    run.log_metrics({"mean@1": 0.5, "timing(s)/gen": 2}, at=now, step=1)
    run.log_params({"a": 1})
    run.log_params({"a": 2})  # which MLflow will refuse
    assert not tracker.flush()
    services = Services(Workspace(tmp_path))
    tmp_path.joinpath("services").mkdir()
    services.lease.pin()  # as after `reprise up` and a restart of the machine
    with services.running():
        again = TrackedRun(tracker, "run", "run")
        again.log_metrics({"mean@1": 0.5}, at=now, step=1)
        again.set_state("completed")
        assert tracker.flush()

        stored = tracker.client.get_run(run.id)
        assert (again.id, stored.info.status) == (run.id, "FINISHED")
        assert stored.data.metrics == pytest.approx({"mean_at_1": 0.5, "timing_s_/gen": 2})
        assert len(tracker.client.get_metric_history(run.id, "mean_at_1")) == 1
    assert not services.is_running()
    assert [warning.split()[1] for warning in warnings] == ["does", "refused"]
