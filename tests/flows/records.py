"""Reads what runs have left, in the workspace and in MLflow."""

import json
import os
from pathlib import Path

from reprise.artifacts.formats.events import EventLog


def stage_folder(summary, stage):
    return Path(summary["dir"], stage.partition(".")[0], summary["stages"][stage]["fingerprint"])


def manifest(summary, stage):
    return json.loads((stage_folder(summary, stage) / "manifest.json").read_text())


def steps_by_attempt(summary):
    """The metrics of each RL step, by its number, for each job of the train stage."""
    logs = sorted(stage_folder(summary, "train").glob("logs/attempt-*/events.jsonl"))
    return [{each.step: each.values for each in EventLog(log).read_new() if "reward" in each.values} for log in logs]


def reused(summary):
    return {name for name, stage in summary["stages"].items() if stage["reused"]}


def tracked_runs(mlflow, run):
    """The pipeline's MLflow run, and those under it."""
    experiment = [mlflow.get_experiment_by_name("reprise").experiment_id]
    (parent,) = mlflow.search_runs(experiment, f"attributes.run_name = '{run}'")
    return parent, mlflow.search_runs(experiment, f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'")


def files_with(secret, root, but=()):
    files = [Path(folder, name) for folder, _, names in os.walk(root) for name in names]
    return [file for file in files if file not in but and file.is_file() and secret.encode() in file.read_bytes()]
