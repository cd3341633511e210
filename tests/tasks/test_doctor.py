"""What the pool stage makes of a report. The job that makes one has tests of its own."""

from unittest.mock import MagicMock, patch

import pytest

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.doctor import Check, Report
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.pool import Pool


@pytest.fixture
def stage(tmp_path):
    stage = MagicMock(recipe=read_recipe("demo", [], tmp_path), logs=tmp_path, devices=2)
    stage.context.run.id, stage.context.workspace.root = "abc", tmp_path
    return stage


def test_a_failure_ends_the_stage_and_a_warning_is_passed_on(stage):
    stage.api.live_jobs.return_value = ["abc-doctor-1"]
    wrong = Check(name="broadcast", state="failed", detail="wrong")
    checks = [wrong.at("a", 0), wrong.at("b", 2), wrong.at("b", 3), Check(name="disk", state="warning", detail="low")]
    report = Report(accelerator="cpu", checks=checks, bandwidth={"all-gather (list)": 1.5})
    with (
        patch("reprise.tasks.pool.run_doctor", return_value=report),
        pytest.raises(EngineError, match="broadcast on node a, rank 0 and node b, ranks 2, 3: wrong"),
    ):
        Pool._check_devices(stage)
    stage.log_warning.assert_called_once_with("disk: low")
    stage.api.end.assert_called_once_with(["abc-doctor-1"])
    assert stage.tracked.log_metrics.call_args.args == ({"bandwidth/all-gather list": 1.5},)


def test_a_job_that_outlived_its_flow_keeps_its_devices(stage):
    stage.api.live_jobs.return_value = ["abc-train-0f-1"]
    Pool._check_devices(stage)
    assert not stage.submit.called and not stage.api.end.called
