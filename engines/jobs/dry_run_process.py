"""Runs dry_run.py in a process of its own: a user's function may crash, hang, or import what a driver must not."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.system.processes import last_line, run_to_end


def run_trial(
    python: Path, settings: Recipe | TrainJob, sections: Sequence[str], log: Path, variables: Mapping[str, str]
) -> None:
    sent = settings.model_dump_json(
        include={"algorithm": True, "reward": True, "rollout": True, "pool": {"timeout_seconds"}}
    )
    command = [str(python), "-m", "reprise.engines.jobs.dry_run", sent, *sections]
    if run_to_end(command, log, {**os.environ, **variables}, settings.pool.timeout_seconds):
        raise InputError(last_line(log), log)
