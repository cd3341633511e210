"""Steps that are trained again, against a real MLflow server."""

# ruff: noqa: F811
import time
from unittest.mock import patch

import pytest
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

from reprise.artifacts.tracking.journal import Tracker
from reprise.artifacts.tracking.journal_sender import JournalSender
from reprise.artifacts.tracking.server import MlflowServer
from tests.mlflow_server import mlflow_uri as uri  # noqa: F401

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
