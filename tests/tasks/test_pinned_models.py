"""Models in a Hugging Face cache, whose branch moves between a run's attempts."""

from unittest.mock import patch

import pytest
from huggingface_hub import constants

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.model_files import locate_model
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.tasks.base.starting_point import pinned_inputs
from tests.tasks.contexts import without_servers

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def publish(commit, *references):
        for name in ("student", "teacher"):
            repository = tmp_path / "cache" / f"models--team--{name}"
            for file in ("config.json", "tokenizer.json", "model.safetensors"):
                write_text(repository / "snapshots" / commit / file, "{}")
            for reference in references:
                write_text(repository / "refs" / reference, commit)

    publish(OLD, "main", "release/1")
    return publish


def new_run(folder, model):
    phases = [{"name": "first", "algorithm": {"name": "distil", "teacher": {"path": "team/teacher"}}}, {"name": "last"}]
    rows = {"path": "/rows.jsonl"}
    return Run(
        folder,
        RunRecord(recipe=Recipe(model={"path": model}, data={"train": rows}, eval={"sets": [rows]}, phases=phases)),
    )


def commits_read(run):
    with (
        patch("reprise.tasks.base.prefect_ui.get_run_logger"),
        pinned_inputs(without_servers(Workspace(run.folder.parent), run), may_skip=False),
    ):
        first, last = run.recipe.each_phase().values()
        return [locate_model(path).name for path in (first.model.path, last.model.path, first.algorithm.teacher.path)]


def test_a_retry_reads_the_commits_of_the_first_attempt_and_a_new_run_the_newest(tmp_path, publish):
    assert commits_read(new_run(tmp_path / "one", "team/student")) == [OLD] * 3
    publish(NEW, "main")
    retried = Run.open(tmp_path / "one")
    assert commits_read(retried) == [OLD] * 3
    assert (retried.recipe.model.path, retried.recipe.registered_name) == (f"team/student@{OLD}", "student-rl")
    assert commits_read(new_run(tmp_path / "two", "team/student")) == [NEW] * 3


@pytest.mark.parametrize("revision", ["release/1", OLD])
def test_a_revision_can_be_named(tmp_path, publish, revision):
    publish(NEW, "main")
    run = new_run(tmp_path / "one", f"team/student@{revision}")
    assert (commits_read(run), run.record.recipe.registered_name) == ([OLD, OLD, NEW], "student-rl")


def test_a_revision_that_does_not_exist_is_named(publish):
    with pytest.raises(InputError, match=r"team/student@v9.*Check the name, the revision"):
        locate_model("team/student@v9")
