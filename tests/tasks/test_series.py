"""What decides whether a scheduled run trains, and which faults are waited out. Neither needs a server."""

import shutil
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.errors import EngineError, InputError, TransientError
from reprise.artifacts.formats.outputs import Verdict
from reprise.artifacts.store.runs import Run, RunRecord, StartingPoint
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.pools.base import pool_lease
from reprise.engines.pools.jobs_api import JobsApi
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.base import retry, starting_point
from reprise.tasks.base.job_stage import EngineLogs
from reprise.tasks.base.series import Skipped, require_changes, series_lock
from reprise.tasks.base.starting_point import pinned_inputs
from tests.engines.images.fixtures import serving
from tests.files import write_rows
from tests.flows.user import User
from tests.tasks.contexts import without_servers


@pytest.fixture
def user(tmp_path, tiny_models, monkeypatch):
    monkeypatch.setattr(starting_point, "log_info", lambda *_: None)
    monkeypatch.setattr(starting_point, "log_warning", lambda *_: None)
    return User(tmp_path, shutil.copytree(tiny_models / "llama", tmp_path / "model"))


def new_run(user, *overrides, series="weekly"):
    workspace = Workspace(user.workspace)
    record = RunRecord(recipe=read_recipe("recipe.yaml", overrides, user.folder), series=series)
    return Run(workspace.runs / f"run{len(workspace.all_runs()[0])}", record)


def start(user, run, state="completed"):
    with pinned_inputs(without_servers(Workspace(user.workspace), run), may_skip=not run.record.series_digests):
        run.record.progress.state = state
    return run


@pytest.mark.integration
def test_a_run_is_skipped_only_if_the_last_completed_one_had_the_same_inputs(user):
    start(user, new_run(user), state="failed")
    start(user, new_run(user))
    (user.folder / "train.jsonl").touch()
    with pytest.raises(Skipped, match="since run run1"):
        start(user, new_run(user))
    start(user, new_run(user, series="another"))
    write_rows(user.folder / "test.jsonl", [{"question": "new", "answer": 7}])
    start(user, new_run(user))
    with (user.folder / "model/model.safetensors").open("ab") as weights:
        weights.write(b" ")
    start(user, new_run(user))
    start(user, new_run(user, "seed=1"))
    with pytest.raises(Skipped, match="since run run5"):
        start(user, new_run(user, "seed=1"))


@pytest.mark.parametrize(("champion", "is_change"), [("4", False), ("5", False), ("6", True)])
@pytest.mark.integration
def test_only_a_champion_from_elsewhere_is_a_change(user, champion, is_change):
    last, run = start(user, new_run(user)), new_run(user)
    last.record.champion, run.record.champion = StartingPoint(version="4"), StartingPoint(version=champion)
    last.record.progress.verdict = Verdict(name="m", version="5", promoted=True, reasons=())
    last.save()
    run.record.series_digests = last.record.series_digests
    if is_change:
        assert require_changes(Workspace(user.workspace), run).endswith("the champion")
    else:
        with pytest.raises(Skipped):
            require_changes(Workspace(user.workspace), run)


@pytest.mark.integration
def test_a_retry_reads_the_snapshot_unless_the_check_refused_it(user):
    run, live = new_run(user), user.folder / "train.jsonl"
    with pytest.raises(InputError), pinned_inputs(without_servers(Workspace(user.workspace), run), may_skip=True):
        raise InputError("a broken row")
    live.write_text("mended")
    start(user, run, state="failed")
    (copy := run.record.snapshots[str(live)]).write_text("altered")
    assert start(user, run).recipe.data.train.path == str(copy) and copy.read_text() == "mended"
    live.write_text("next week's")
    assert start(user, run).recipe.data.train.path == str(copy) and copy.read_text() == "mended"
    copy.unlink()
    with pytest.raises(InputError, match="is damaged, and the file has changed"):
        start(user, run)


@pytest.mark.integration
def test_one_folder_gives_each_use_its_own_snapshot_and_a_new_file_is_a_change(user):
    (folder := user.folder / "sums").mkdir()
    for split in ("train", "test"):
        shutil.copy(user.folder / f"{split}.jsonl", folder)
    paths = "data.train=[{path: sums}, {path: 'tr*.jsonl'}]", "eval.sets.0.path=sums"
    recipe = start(user, new_run(user, *paths)).recipe
    with pytest.raises(Skipped):
        start(user, new_run(user, *paths))
    write_rows(folder / "train-2.jsonl", [{"question": "new", "answer": 7}])
    assert [read_dataset(each).rows for each in (*recipe.data.sources, *recipe.eval.sets)] == [50, 50, 30]
    assert read_dataset(start(user, new_run(user, *paths)).recipe.data.sources[0]).rows == 51


@pytest.mark.integration
def test_runs_overlap_neither_with_a_flow_nor_with_the_job_of_one_that_was_killed(user):
    workspace, first = Workspace(user.workspace), start(user, new_run(user), state="running")

    def enter(run, may_skip=True):
        with series_lock(workspace, run, may_skip=may_skip):
            pass

    with series_lock(workspace, first, may_skip=True):
        with pytest.raises(Skipped):
            enter(new_run(user))
        with pytest.raises(InputError):
            enter(new_run(user), may_skip=False)
        enter(new_run(user, series="another"))
    with pool_lease(first.cluster_folder).held():
        with pytest.raises(Skipped):
            enter(new_run(user))
        enter(first)
    enter(new_run(user))


@pytest.mark.parametrize(
    ("statuses", "waits", "error"),
    [([503, 500, 404], [2, 4], None), ([503] * 4, [2, 4, 8], TransientError), ([400], [], EngineError)],
)
def test_a_busy_service_is_asked_again_with_back_off_and_a_refusal_is_not(monkeypatch, statuses, waits, error):
    replies, waited = list(statuses), []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=waited.append))

    class Service(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(replies.pop(0))

    with serving(Service) as address:
        try:
            assert retry.with_retries(lambda: JobsApi(f"http://{address}", None).poll("name"), 3, print) is error
        except EngineError as raised:
            assert type(raised) is error
    assert (waited, replies) == (waits, [])


def test_engine_logs_come_in_whole_lines_without_secrets_and_within_bounds(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    log, logs = tmp_path / "job.log", EngineLogs(tmp_path, from_start=True)
    log.write_text("first\nthe token is hun")
    assert logs.read_new(log) == "first"
    log.write_text("first\nthe token is hunter2\n")
    assert [logs.read_new(log), logs.read_new(log)] == ["the token is [hidden]", ""]
    log.write_text(log.read_text() + "hunter2 again\n" * 10_000)
    text = logs.read_new(log)
    assert len(text) < 5000 and set(text.splitlines()) == {f"[more in {log}]", "[hidden] again"}
