"""Rehearsals have a workspace of their own inside the user's, with its own runs, baselines, Prefect and MLflow."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.recipe.phases import PHASE_SECTIONS
from reprise.artifacts.recipe.schema import Retention
from reprise.artifacts.store.retention import remove, unused_copies
from reprise.artifacts.store.runs import Run, run_lock
from reprise.artifacts.store.workspace import HOME_VARIABLE, Workspace
from reprise.artifacts.tracking.webhook import WEBHOOK_VARIABLE
from reprise.engines.pools.backends import release_pools
from reprise.engines.rehearsal.proved import proved
from reprise.engines.rehearsal.unproved import unproved
from reprise.engines.system.processes import reserved_ports
from reprise.flows.servers.local import MLFLOW, PREFECT

_RUNS_KEPT = 3


def rehearsals_in(workspace: Workspace) -> Workspace:
    return Workspace(workspace.root / "rehearsals")


@contextmanager
def isolated_workspace(workspace: Workspace) -> Iterator[Workspace]:
    """Within the block, this process knows none of the user's servers. Only the engine environments are shared."""
    own, before = rehearsals_in(workspace), dict(os.environ)
    for folder in (workspace.images, own.root):
        folder.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        own.images.symlink_to(os.path.relpath(workspace.images, own.root))
    with reserved_ports(2) as ports:
        try:
            for name in before:
                if name.startswith(("PREFECT_", "MLFLOW_", WEBHOOK_VARIABLE)):
                    del os.environ[name]
            os.environ[HOME_VARIABLE] = str(own.root)
            os.environ.update(
                {server.port_variable: str(port) for server, port in zip((PREFECT, MLFLOW), ports, strict=True)}
            )
            yield own
        finally:
            os.environ.clear()
            os.environ.update(before)


def remove_old_rehearsals(rehearsals: Workspace) -> None:
    """Keeps the newest few, and what they need. `reprise gc` does not look here."""
    runs, problems = rehearsals.all_runs()[0], list[str]()
    for run in runs[_RUNS_KEPT:]:
        with suppress(InputError, OSError), run_lock(run.folder):
            release_pools(run.cluster_folder, problems.append)
            remove(run.folder)

    needed = [twin.folder.resolve() for run in runs if run.record.rehearsal for twin in run.record.rehearsal.twins]
    for folder in (rehearsals.root / "twins", rehearsals.tokens, rehearsals.baselines):
        for copy in unused_copies(folder, needed, Retention(days=0)):
            remove(copy)


def rehearsal_summary(run: Run) -> dict[str, Any]:
    """The summary of the run, with what it proved, what it could not prove, and what it changed in the recipe."""
    rehearsal = run.record.rehearsal
    assert rehearsal
    # Once resolved, a recipe's own sections repeat its last phase's.
    unlisted = {"accelerators", *(PHASE_SECTIONS if rehearsal.original.phases else ())}
    before, after = (
        flatten(each.model_dump(mode="json", exclude=unlisted)) for each in (rehearsal.original.resolved(), run.recipe)
    )
    return run.summary() | {
        "warnings": list(rehearsal.warnings),
        "proved": list(proved(run, rehearsal)),
        "not_proved": list(unproved(run, rehearsal)),
        "changed": [
            {"key": key, "before": before.get(key), "after": after.get(key)}
            for key in sorted(before.keys() | after.keys())
            if before.get(key) != after.get(key)
        ],
    }
