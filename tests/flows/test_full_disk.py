"""A full disk is named, with what `gc` would free."""

import errno
import os
import subprocess
import sys

import pytest

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.disk import describe_room, keep_reserve
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.store.runs import Progress, Run, RunRecord
from reprise.engines.accelerators import find_accelerator
from reprise.engines.doctor import machine
from reprise.flows.cli import _execute
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime import full_disk
from reprise.flows.runtime.full_disk import explain_full_disk

DAY = 24 * 3600


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Of its completed runs, two are old. Each has a checkpoint of 3 MB, as has one that failed."""
    monkeypatch.setenv("REPRISE_HOME", str(home := tmp_path / "home"))
    recipe = read_recipe("demo", [], tmp_path)
    for name, state, age in [
        ("a", "completed", 90),
        ("b", "completed", 60),
        ("c", "completed", 1),
        ("d", "failed", 99),
    ]:
        record = RunRecord(recipe=recipe, progress=Progress(state=state))
        record.created -= age * DAY
        Run(home / "runs" / name, record).save()
        (folder := home / "runs" / name / "train/abc/checkpoints").mkdir(parents=True)
        (folder / "weights").write_bytes(bytes(3_000_000))
    (home / "site.yaml").write_text("retention: {runs: 1}")
    keep_reserve(home)
    return home


def no_space(file):
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(file))


def wrapped(error):
    (outer := InputError("Cannot write it.")).__context__ = error
    return outer


@pytest.mark.parametrize(
    "arrival",
    [lambda error: error, wrapped, lambda error: EngineError(f"OSError: {error}")],
    ids=["bare", "ours", "job"],
)
def test_the_workspace_is_named_with_what_gc_would_free_and_gives_up_its_reserve(home, arrival):
    problem = explain_full_disk(arrival(no_space(home / "runs/d/train/abc/rollouts/step-1.parquet")))
    assert problem.startswith(f"The disk of the workspace {home} is full") and "Errno" not in problem
    assert "would free up to 6.0 MB, and with `retention.runs=0 retention.days=0` up to 9.0 MB" in problem
    assert not (home / "reserve").exists()
    assert explain_full_disk(EngineError(problem)) is None


def test_gc_is_no_help_on_another_disk(home):
    problem = explain_full_disk(no_space("/dev/shm/segment"))
    assert problem.startswith("The disk of /dev/shm is full") and "would free nothing there" in problem
    assert (home / "reserve").exists()


def test_a_message_that_says_how_much_room_is_needed_stays(home):
    message = f"The checkpoint could not be saved. {describe_room(home / 'runs/d', 10**15)}"
    assert explain_full_disk(EngineError(message)).startswith(f"{message} `reprise gc` would free up to 6.0 MB")


def test_an_engine_that_dies_without_a_word_is_explained_only_while_the_disk_is_full(home, monkeypatch):
    silent = EngineError("The job ended without a result.")
    assert explain_full_disk(silent) is None
    monkeypatch.setattr(full_disk, "free_bytes", lambda _: 0)
    assert explain_full_disk(InputError("Unknown key `step`.")) is None
    problem = explain_full_disk(silent)
    assert f"the workspace {home} is full" in problem and problem.endswith(str(silent))


def test_a_recipe_that_gc_is_given_does_not_shorten_the_sites_retention(home):
    (home / "site.yaml").write_text("retention: {runs: 1, days: 365}")
    (recipe := home / "mine.yaml").write_text("extends: demo\nretention: {runs: 0, days: 30}")
    assert _execute(["gc", str(recipe)]).text == "Nothing is due for removal."


def test_the_events_after_half_a_line_are_read(tmp_path):
    (file := tmp_path / "events.jsonl").write_text('{"format":1,"kind":"metr')
    EventLog(file).warning("there is room again")
    assert [each.message for each in EventLog(file).read_new()] == ["there is room again"]


def test_the_warning_names_the_workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda _: 5 * 10**8)
    warning = next(each for each in machine.check_host(tmp_path, find_accelerator("cpu")) if each.name == "disk")
    assert warning.detail.startswith(f"the disk of {tmp_path} has only 500.0 MB free for the workspace")


def test_a_result_that_cannot_be_printed_is_no_traceback(home):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-c", "import sys; from reprise.flows.cli import main; sys.exit(main())", "status"]
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr) == (
        1,
        "The result could not be written to standard output: No space left on device.\n",
    )
