"""The journal and the registry, against a real MLflow server."""

# ruff: noqa: F811
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

from reprise.artifacts.tracking.journal import Tracker
from reprise.artifacts.tracking.registry import CHAMPION, PREVIOUS, Registry, aliased_versions
from reprise.artifacts.tracking.server import JournalSender, MlflowServer
from tests.mlflow_server import mlflow_uri as uri  # noqa: F401
from tests.watching import free_ports

pytestmark = pytest.mark.integration


def send(tracker, uri, log_warning=pytest.fail):
    """As a new process would."""
    server = MlflowServer(uri)
    JournalSender(tracker.journal, server, log_warning).send()
    return server


def test_the_record_outlasts_an_outage_and_its_writer_with_legal_names_and_no_doubles(uri, tmp_path):
    first, now, warnings = Tracker(tmp_path / "one"), time.time(), []
    stage = first.pipeline_run.child("train", "abc")
    stage.set_state("running")
    stage.log_curves({"mean@1": 0.5, "timing(s)/gen": 2}, at=now, step=1)
    stage.log_curves({"mean@1": 0.6}, at=now + 1, step=2)
    stage.log_params({"a": 1})
    with pytest.raises(Exception, match="onnection"):
        send(first, f"http://127.0.0.1:{free_ports(1)[0]}")
    with (first.journal.folder / "journal.jsonl").open("a") as journal:
        journal.write('{"format": 1, "run": "on')  # the writer is killed

    second = Tracker(tmp_path / "one")
    second.end_open_runs("failed")
    server = send(second, uri)
    assert server.client.get_run(server.find_run("one/train/abc")).info.status == "FAILED"
    stage = second.pipeline_run.child("train", "abc")
    stage.log_params({"a": 2})  # which MLflow will refuse
    for step, value in [(1, 0.5), (2, 0.7), (3, None)]:
        stage.log_curves({"mean@1": value}, at=now + 10 + step, step=step)
    stage.set_state("completed")
    server = send(second, uri, warnings.append)

    parent, stored = server.client.search_runs(
        [server.experiment], "tags.`reprise.id` LIKE 'one%'", order_by=["run_name"]
    )
    assert (stored.info.status, stored.data.tags["mlflow.parentRunId"]) == ("FINISHED", parent.info.run_id)
    assert stored.data.metrics.keys() == {"mean_at_1", "timing_s_/gen"}
    curve = server.client.get_metric_history(stored.info.run_id, "mean_at_1")
    assert [(point.step, str(point.value)) for point in curve] == [(1, "0.5"), (2, "0.6"), (3, "nan")]
    assert [warning.split()[1] for warning in warnings] == ["refused"]


def test_a_server_that_has_lost_the_run_gets_all_of_it_again(uri, tmp_path):
    tracker = Tracker(tmp_path / "two")
    tracker.pipeline_run.log_metrics({"accuracy": 0.1})
    server = send(tracker, uri)
    server.client.delete_run(server.find_run("two"))
    tracker.pipeline_run.log_metrics({"accuracy": 0.1, "other": 1})
    server = send(tracker, uri)
    assert server.client.get_run(server.find_run("two")).data.metrics == {"accuracy": 0.1, "other": 1}


@pytest.mark.parametrize(("call", "status"), [("log_batch", "RUNNING"), ("log_artifact", "FINISHED")])
def test_a_server_that_reads_but_cannot_write_loses_nothing(uri, tmp_path, call, status):
    tracker, server = Tracker(tmp_path / call), MlflowServer(uri)
    tracker.pipeline_run.log_metrics({"accuracy": 0.1})
    (tmp_path / call / "report.html").touch()
    tracker.pipeline_run.log_file(tmp_path / call / "report.html")
    tracker.pipeline_run.set_state("completed")
    with (
        patch.object(server.client, call, side_effect=MlflowException("the disk is full")),
        pytest.raises(MlflowException),
    ):
        JournalSender(tracker.journal, server, pytest.fail).send()
    run = server.find_run(call)
    assert server.client.get_run(run).info.status == status
    stored = send(tracker, uri).client.get_run(run)
    assert (stored.info.status, stored.data.metrics) == ("FINISHED", {"accuracy": 0.1})
    assert [each.path for each in server.client.list_artifacts(run)] == ["report.html"]


def test_two_threads_make_one_run(uri):
    server = MlflowServer(uri)
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: server.ensure_run("four/train/f", time.time()), range(4)))) == 1


def test_the_previous_champion_keeps_an_alias_and_a_rollback_is_remembered(uri):
    server = MlflowServer(uri)
    registry, run = Registry(server, "my model"), server.ensure_run("three", time.time())
    assert registry.aliased(CHAMPION) is None
    first, second, again = (registry.register(digest, run) for digest in "abb")
    for version in (first, second, again):
        registry.set_champion(version)

    def aliases():
        return {alias.partition("@")[2]: version.number for alias, version in aliased_versions(server)}

    assert aliases() == {CHAMPION: "2", PREVIOUS: "1"}
    registry.roll_back(second, to=first)
    assert (aliases(), registry.register("b", run).was_rolled_back) == ({CHAMPION: "1", PREVIOUS: "2"}, True)
    registry.roll_back(first, to=registry.aliased(PREVIOUS))
    assert not registry.aliased(CHAMPION).was_rolled_back


NOW = time.time()
# With a reward, a step has ended. Without one, training starts from it.
FIRST = [(0, None), (1, 0.1), (2, 0.2), (3, 0.3), (4, 0.4)]
SECOND = [(2, None), (3, 0.9)]


def relay(folder, events):
    """As a new flow does, from the first event on."""
    tracker = Tracker(folder)
    stage = tracker.pipeline_run.child("train", "abc")
    stage.log_params({"seed": 1})
    for number, (step, reward) in enumerate(events):
        if reward is None:
            stage.undo_curves(after=step, at=NOW + number)
        else:
            stage.log_curves({"reward": reward}, at=NOW + number, step=step)
    return tracker.journal


@pytest.mark.parametrize("may_delete", [True, False])
def test_only_the_steps_that_led_to_the_weights_stay(uri, tmp_path, may_delete):
    folder, server = tmp_path / str(may_delete), MlflowServer(uri)
    refusal = MlflowException("no", PERMISSION_DENIED)
    with patch.object(server.client, "delete_run", side_effect=server.client.delete_run if may_delete else refusal):
        for events in (FIRST, FIRST + SECOND, FIRST + SECOND):
            JournalSender(relay(folder, events), server, pytest.fail).send()

    children = server.client.search_runs(
        [server.experiment], f"tags.`mlflow.parentRunId` = '{server.find_run(folder.name)}'"
    )
    by_name = {each.info.run_name: each for each in children}
    assert sorted(each.info.run_name for each in children) == ["train", *["undone"] * (not may_delete)]
    stage = by_name["train"]
    assert stage.info.run_id == MlflowServer(uri).find_run(f"{folder.name}/train/abc")
    curve = server.client.get_metric_history(stage.info.run_id, "reward")
    assert [(point.step, point.value) for point in curve] == [(1, 0.1), (2, 0.2), (3, 0.9)]
    assert (stage.data.metrics, stage.data.params) == ({"reward": 0.9}, {"seed": "1"})
