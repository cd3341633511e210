"""What users stored with any release opens, whole."""

from pathlib import Path

import pytest

from reprise.artifacts.files.documents import FORMAT, read_table
from reprise.artifacts.formats.checkpoints import Checkpoints
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.manifests import verified_manifest
from reprise.artifacts.formats.rollouts import TRAINED, SampleFiles, from_table
from tests.engine_pytest import IMAGES
from tests.flows.records import stage_folder
from tests.flows.user import User
from tests.released.workspaces import ARCHIVES, BACKENDS, STEPS, run_on, unpack

each_run = pytest.mark.parametrize("backend", BACKENDS)
each_archive = pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)


def test_each_version_of_the_format_has_a_workspace():
    assert len(ARCHIVES) == FORMAT


@each_archive
@each_run
def test_records_manifests_samples_events_and_checkpoints_open(archive, backend, tmp_path):
    workspace = unpack(archive, tmp_path)
    run = run_on(workspace, backend)
    summary = run.summary()
    assert (summary["state"], summary["step"], summary["eval"][0]["rows"]) == ("completed", STEPS, 30)
    assert (run.recipe.rollout.samples, run.recipe.train.optimizer.learning_rate) == (16, 0.01)
    for stage in ("check", "train", "convert", "evaluate"):
        assert verified_manifest(stage_folder(summary, stage), workspace.digests).files
    assert all(len(read_table(file)) for file in run.folder.rglob("*.parquet"))

    trained = stage_folder(summary, "train")
    (checkpoint,), broken = Checkpoints(trained).survey()
    assert (checkpoint.state.step, broken) == (STEPS, {})
    events = EventLog(trained / "logs/attempt-1/events.jsonl").read_new()
    rewards = {event.step: event.values["reward"] for event in events if "reward" in event.values}
    for step in range(1, STEPS + 1):
        samples = from_table(read_table(SampleFiles(trained).path(TRAINED, step)))
        assert sum(each.reward for each in samples) / 64 == pytest.approx(rewards[step])


@pytest.mark.slow
@each_archive
@each_run
def test_training_goes_on(archive, backend, tmp_path):
    workspace = unpack(archive, tmp_path / "stored")
    workspace.images.symlink_to(IMAGES)
    user, run = User(tmp_path, tmp_path / "stored/model"), run_on(workspace, backend)
    ended = user.reprise("retry", run.id, f"train.steps={STEPS + 1}", "--json", REPRISE_HOME=str(workspace.root))
    assert ended.code == 0, ended.err
    assert f"resuming from step {STEPS}" in ended.err
    assert ended.json["step"] == STEPS + 1 and Path(ended.json["model"]).is_dir()
