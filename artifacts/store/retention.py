"""Which stored files may go. Records, reports, manifests, logs and evaluations' answers always stay."""

import math
import shutil
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.formats.rollouts import FILTERED, TRAINED
from reprise.artifacts.recipe.schema import Retention
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.workspace import Workspace

_HEAVY = ("train/*/checkpoints", f"train/*/{TRAINED}", f"train/*/{FILTERED}", "convert/*/model")
_DAY_SECONDS = 24 * 3600
# A run that is going on may read a copy that no record names.
_FRESH_SECONDS = _DAY_SECONDS


def expired_runs(runs: Sequence[Run], rule: Retention, *, overrules: bool) -> list[Run]:
    """Of runs that come newest first. One that failed or was cancelled is unfinished, and never expires."""

    def is_expired(run: Run, newer: float) -> bool:
        own = {} if overrules else run.record.recipe.retention.model_dump(exclude_defaults=True)
        age = (time.time() - (run.record.progress.ended or run.record.created)) / _DAY_SECONDS
        return newer >= max(rule.runs, own.get("runs", 0)) and age >= max(rule.days, own.get("days", 0))

    completed = [run for run in runs if run.record.progress.state == "completed" and run.record.kind == "pipeline"]
    old = [run for newer, run in enumerate(completed) if is_expired(run, newer)]
    old += [run for run in runs if run.record.progress.state == "skipped" and is_expired(run, math.inf)]
    return [run for run in old if expendable(run)]


def may_be_retried(run: Run) -> bool:
    """Without training again, so that its inputs are still wanted."""
    return run.record.progress.state != "completed" or bool(expendable(run))


def expendable(run: Run) -> list[Path]:
    heavy = [path for pattern in _HEAVY for path in sorted(run.folder.glob(pattern))]
    return heavy or ([run.folder] if run.record.progress.state == "skipped" else [])


def inputs_of(runs: Iterable[Run]) -> dict[Path, str]:
    """Each file or folder that a retry of these runs would read, with the run's id."""
    needed: dict[Path, str] = {}
    for run in runs:
        recipe = run.recipe
        paths = [recipe.model.path, *(each.path for each in recipe.sources)]
        needed |= {Path(path).resolve(): run.id for path in (*paths, run.record.subject) if path}
    return needed


def unused_copies(folder: Path, needed: Collection[Path], rule: Retention) -> list[Path]:
    """Of snapshots, tokens, fetched models or baselines. Whoever uses one touches it."""
    latest_use = time.time() - max(rule.days * _DAY_SECONDS, _FRESH_SECONDS)
    old = [copy for copy in sorted(folder.glob("*")) if copy.stat().st_mtime < latest_use]
    return [copy for copy in old if not any(path.is_relative_to(copy.resolve()) for path in needed)]


def expendable_bytes(workspace: Workspace, runs: Sequence[Run], rule: Retention, *, overrules: bool) -> int:
    """The most that `gc` frees by this rule. It also spares what the registry names, which is not asked here."""
    expired = expired_runs(runs, rule, overrules=overrules)
    needed = inputs_of(run for run in runs if run not in expired and may_be_retried(run))
    folders = (workspace.snapshots, workspace.tokens, workspace.baselines, workspace.fetched)
    copies = [copy for folder in folders for copy in unused_copies(folder, needed, rule)]
    return sum(map(size_of, [*copies, *(path for run in expired for path in expendable(run))]))


def size_of(path: Path) -> int:
    return (
        0
        if path.is_symlink()
        else sum(file.lstat().st_size for file in (files_under(path) or [path]) if file.is_file())
    )


def remove(path: Path) -> None:
    """Of a link, only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
