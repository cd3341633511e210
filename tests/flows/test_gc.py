"""Retention, on runs that are only folders, with a real MLflow server."""

# ruff: noqa: F811
import os
import time

import pytest

from reprise.artifacts.files.atomic import files_under, write_text
from reprise.artifacts.formats.outputs import Verdict
from reprise.artifacts.store.runs import Progress, Run, RunRecord
from reprise.artifacts.tracking.registry import PATH, RUN, Registry
from reprise.artifacts.tracking.server import MlflowServer
from reprise.flows.cli import _execute
from reprise.flows.recipe_files import read_recipe
from tests.engines.pools.conftest import workspace  # noqa: F401
from tests.mlflow_server import mlflow_uri  # noqa: F401
from tests.watching import free_ports

DAY = 24 * 3600
HEAVY = ("train/f/checkpoints/step-000001/weights", "train/f/rollouts/step-000001.parquet", "convert/f/model/weights")


def old_run(home, name, state="completed", *overrides, days=40, **fields):
    ended = time.time() - days * DAY
    verdict = Verdict(name="m", version="1", promoted=False, reasons=()) if state == "completed" else None
    progress = Progress(state=state, ended=ended, verdict=verdict)
    record = RunRecord(recipe=read_recipe("demo", overrides, home), created=ended, progress=progress, **fields)
    run = Run(home / "runs" / name, record)
    run.save()
    for file in (*HEAVY, "evaluate/f/test.parquet", "promote/f/manifest.json") if state != "skipped" else ():
        write_text(run.folder / file, "1234567890")
    return run


def old_snapshot(home, name):
    write_text(file := home / "snapshots" / name / "train.jsonl", "12345")
    os.utime(file.parent, (0, 0))
    return file


@pytest.mark.integration
def test_old_runs_lose_their_weights_unless_a_champion_or_an_unfinished_run_needs_them(
    workspace, mlflow_uri, monkeypatch
):
    def model_of(name):
        return workspace / "runs" / name / "convert/f/model"

    for name in ("old", "champion", "previous", "started-from", "elsewhere"):
        old_run(workspace, name)
    old_run(workspace, "recent", days=25)
    old_run(workspace, "second-newest", days=35)
    old_run(workspace, "for-a-year", "completed", "retention.days=365")
    old_run(workspace, "skipped", "skipped")
    old_run(workspace, "cancelled", "cancelled")
    in_use, unused = old_snapshot(workspace, "a"), old_snapshot(workspace, "b")
    own = f"model.path={model_of('started-from')}", "data.train.path=/live.jsonl"
    old_run(workspace, "failed", "failed", *own, snapshots={"/live.jsonl": in_use})
    server = MlflowServer(mlflow_uri)
    registry = Registry(server, "pruned")
    for name in ("old", "second-newest", "for-a-year", "started-from", "previous", "champion"):
        version = registry.register(name, server.ensure_run(name, time.time()))
        registry.tag(version, {RUN: name, PATH: f"/mounted/elsewhere/{name}"})
        registry.set_champion(version)

    for name in ("champion", "old"):
        write_text(workspace / "fetched" / name / "weights", "1")
        os.utime(workspace / "fetched" / name, (0, 0))
    write_text(workspace / "site.yaml", "retention: {runs: 2}")

    def stored():
        return {file for file in files_under(workspace) if file.name not in ("lock", "lease", "registry.lock")}

    before = stored()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    dry = _execute(["gc", "--dry-run"])
    assert (stored(), "Would remove" in dry.text) == (before, True)
    real = _execute(["gc"])
    gone = {*(workspace / "runs/old" / each for each in HEAVY), workspace / "runs/skipped/run.json", unused}
    gone.add(workspace / "fetched/old/weights")
    assert (before - stored(), real.exit_code) == (gone, 0)
    assert dry.data == real.data | {"dry_run": True}
    assert {each["name"]: each["reason"].split()[-1] for each in real.data["kept"]} == {
        "champion": "pruned@champion",
        "previous": "pruned@previous",
        "started-from": "it",
        "elsewhere": "another",
    }
    assert _execute(["gc"]).data["freed_bytes"] == 0
    assert {each["run"] for each in _execute(["gc", "retention.runs=0"]).data["removed"]} == {
        "second-newest",
        "for-a-year",
    }


def test_without_mlflow_no_run_is_pruned(workspace, monkeypatch):
    run = old_run(workspace, "old")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_ports(1)[0]}")
    write_text(workspace / "site.yaml", "retention: {runs: 0}")
    outcome = _execute(["gc"])
    assert (outcome.exit_code, "the champions are unknown" in outcome.problem) == (1, True)
    assert all((run.folder / each).exists() for each in HEAVY)
