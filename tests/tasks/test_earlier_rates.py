"""Which earlier run's success rates a run starts with."""

import pytest

from reprise.artifacts.formats import success_rates
from reprise.artifacts.formats.manifests import MANIFEST, Manifest, output_digests
from reprise.artifacts.store.runs import Run, RunRecord, StageStatus
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.base.earlier_rates import earlier_rates

READS = {"reward.name": "math", "reward.code": "of one release", "rollout.max_new_tokens": 24, "data.digest": "old"}


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def new_run(workspace, name, *overrides, series="weekly"):
    return Run(workspace.runs / name, RunRecord(recipe=read_recipe("demo", overrides, workspace.root), series=series))


def finished(workspace, name, *overrides, **options):
    run = new_run(workspace, name, *overrides, **options)
    run.record.progress.stages["train"] = StageStatus(state="completed", fingerprint="abc")
    run.record.progress.model = "convert/def/model"
    (run.folder / run.record.progress.model).mkdir(parents=True)
    (folder := run.folder / "train" / "abc").mkdir(parents=True)
    (folder / success_rates.FILE).write_text(name)
    files = output_digests(folder, workspace.digests)
    manifest = Manifest(
        stage="train", fingerprint="abc", reads=READS, output={}, files=files, metrics={}, code="", finished=0
    )
    manifest.write(folder / MANIFEST)
    run.save()
    return run


def found(workspace, run, **changes):
    earlier = earlier_rates(workspace, run, "train", READS | changes)
    return earlier and (earlier.file.read_text(), earlier.starts_over)


def test_a_series_takes_its_newest_intact_rates_whatever_has_happened_to_the_data(workspace):
    finished(workspace, "first")
    second = finished(workspace, "second")
    finished(workspace, "other", series="nightly")
    changes = {"data.digest": "new", "reward.code": "of the next release"}
    assert found(workspace, new_run(workspace, "new"), **changes) == ("second", True)
    (second.folder / "train" / "abc" / success_rates.FILE).write_text("altered")
    assert found(workspace, new_run(workspace, "new")) == ("first", True)


def test_a_run_that_goes_on_from_a_model_takes_the_rates_of_the_run_that_made_it(workspace):
    champion = finished(workspace, "champion")
    finished(workspace, "from the base model")
    start = f"model.path={champion.folder / champion.record.progress.model}"
    assert found(workspace, new_run(workspace, "new", start)) == ("champion", False)
    # Otherwise the same rows would have their turn every week, for as long as the champion stays.
    finished(workspace, "refused", start)
    assert found(workspace, new_run(workspace, "new", start)) == ("refused", True)


@pytest.mark.parametrize("changes", [{"reward.name": "exact"}, {"rollout.max_new_tokens": 99}, {"rollout.top_k": 5}])
def test_rates_of_another_task_are_not_taken(workspace, changes):
    finished(workspace, "first")
    assert found(workspace, new_run(workspace, "new"), **changes) is None


def test_runs_outside_a_series_stay_independent(workspace):
    finished(workspace, "first", series=None)
    assert found(workspace, new_run(workspace, "new", series=None)) is None
