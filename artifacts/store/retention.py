"""Which stored files `reprise gc` may remove. Records, reports, manifests, logs and evaluations always stay."""

import math
import shutil
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.formats.rollouts import FILTERED, TRAINED
from reprise.artifacts.recipe.schema import Retention
from reprise.artifacts.store.runs import FORK, Run

_HEAVY = ("train/*/checkpoints", f"train/*/{TRAINED}", f"train/*/{FILTERED}", "convert/*/model", FORK)
_DAY_SECONDS = 24 * 3600


def expired_runs(runs: Sequence[Run], rule: Retention, *, overrules: bool) -> list[Run]:
    """`runs` must be newest first. A run that failed or was cancelled is unfinished, and never expires."""

    def is_expired(run: Run, newer: float) -> bool:
        own = {} if overrules else run.record.recipe.retention.model_dump(exclude_defaults=True)
        age = (time.time() - (run.record.progress.ended or run.record.created)) / _DAY_SECONDS
        return newer >= max(rule.runs, own.get("runs", 0)) and age >= max(rule.days, own.get("days", 0))

    completed = [run for run in runs if run.record.progress.state == "completed" and run.record.kind == "pipeline"]
    # Trials go by their age alone, or one sweep would push all other runs out.
    old = [
        run for newer, run in enumerate(run for run in completed if not run.record.is_trial) if is_expired(run, newer)
    ]
    unfinished = {run.id for run in runs if run.record.progress.state != "completed"}
    trials = [run for run in completed if run.record.is_trial and run.record.parent not in unfinished]
    old += [run for run in trials if is_expired(run, math.inf)]
    old += [run for run in runs if run.record.progress.state == "skipped" and is_expired(run, math.inf)]
    return [run for run in old if expendable(run)]


def may_be_retried(run: Run) -> bool:
    """Whether a retry could go on without training again, so that the run's inputs are still needed."""
    return run.record.progress.state != "completed" or bool(expendable(run))


def expendable(run: Run) -> list[Path]:
    heavy = [path for pattern in _HEAVY for path in sorted(run.folder.glob(pattern))]
    return heavy or ([run.folder] if run.record.progress.state == "skipped" and not run.record.parent else [])


def inputs_of(runs: Iterable[Run]) -> dict[Path, str]:
    """Each file or folder that a retry of these runs would read, with the run's id."""
    needed: dict[Path, str] = {}
    for run in runs:
        recipe = run.recipe
        paths = [recipe.model.path, *(each.path for each in recipe.sources)]
        needed |= {Path(path).resolve(): run.id for path in (*paths, run.record.subject) if path}
    return needed


def unused_copies(folder: Path, needed: Collection[Path], rule: Retention) -> list[Path]:
    """The old entries of a cache folder: snapshots, tokens, fetched models or baselines. Each use touches its entry."""
    # At least a day, since a run that is going on may read a copy that no record names.
    latest_use = time.time() - max(rule.days, 1) * _DAY_SECONDS
    old = [copy for copy in sorted(folder.glob("*")) if copy.stat().st_mtime < latest_use]
    return [copy for copy in old if not any(path.is_relative_to(copy.resolve()) for path in needed)]


def size_of(path: Path) -> int:
    files = [] if path.is_symlink() else files_under(path) or [path]
    return sum(file.lstat().st_size for file in files if file.is_file())


def remove(path: Path) -> None:
    """A link is removed, and not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
