"""Fixes what a run starts from, so that its retries get the same: the data, the models' commits and the champion."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from reprise.artifacts.data.readers.locating import folder_of
from reprise.artifacts.data.sets.snapshots import is_intact, take_snapshot
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.files.model_files import current_commit
from reprise.artifacts.recipe.data import BUILT_IN_PREFIX, Source
from reprise.artifacts.store.runs import StartingPoint
from reprise.artifacts.tracking.registry import CHAMPION, Registry, weights_of
from reprise.artifacts.tracking.server import mlflow_errors
from reprise.flows.runtime.series import essence_of, require_news
from reprise.tasks.base.context import Context
from reprise.tasks.base.log import log_info, log_warning
from reprise.tasks.base.retry import with_retries


@contextmanager
def fixing_the_start(context: Context, *, may_skip: bool) -> Iterator[None]:
    """What the block refuses is not kept, so that a retry reads the file that the user has mended."""
    run, record = context.run, context.run.record
    before, copies = (dict(record.snapshots), record.champion, record.essence, dict(record.commits)), record.snapshots
    try:
        with_retries(partial(_fix, context), record.recipe.recovery.retries, partial(log_warning, "run"))
        if record.series and may_skip:
            log_info("run", require_news(context.workspace, run))
        yield
    except BaseException:
        record.snapshots, record.champion, record.essence, record.commits = before
        if failure := record.progress.failure:
            for source in record.recipe.sources:
                if snapshot := copies.get(source.selection):
                    original = source.path if source.is_one_file else folder_of(source.path)
                    failure.message = failure.message.replace(str(snapshot), original)
        raise
    run.save()


def _fix(context: Context) -> None:
    record, recipe = context.run.record, context.run.record.recipe
    if recipe.model.start_from == "champion" and record.champion is None:
        record.champion = _champion(context)
    # A series and a guard set compare the base model even when the champion is trained.
    needs_base = record.series or recipe.eval.max_drops or not (record.champion and record.champion.folder)
    for name in (*[recipe.model.path] * bool(needs_base), *recipe.teachers * (record.kind != "evaluate")):
        if name not in record.commits and not Path(name).is_absolute():
            record.commits[name] = current_commit(name)
            log_info("run", f"{name} is pinned to its commit {record.commits[name]}")
    if record.series:
        for source in recipe.sources:
            if not source.path.startswith(BUILT_IN_PREFIX):
                record.snapshots[source.selection] = _snapshot(context, source)
        record.essence = record.essence or essence_of(context.workspace, context.run)


def _champion(context: Context) -> StartingPoint:
    name = context.run.record.recipe.registered_name
    with mlflow_errors("name the champion"):
        champion = Registry(context.mlflow, name).aliased(CHAMPION)
    if champion is None:
        log_info("run", f"{name} has no champion yet, so this starts from the base model")
        return StartingPoint()
    try:
        folder = weights_of(champion, context.workspace)
    except DamagedError as error:
        raise InputError(f"The champion of {name} cannot be trained. {error} Restore them, or roll back.") from None
    log_info("run", f"starting from the champion, version {champion.number} of {name}")
    return StartingPoint(version=champion.number, folder=folder)


def _snapshot(context: Context, source: Source) -> Path:
    earlier = context.run.record.snapshots.get(source.selection)
    if earlier and is_intact(earlier, context.workspace):
        return earlier
    snapshot, notes = take_snapshot(source, context.workspace)
    for note in notes:
        log_warning("run", note)
    if earlier and snapshot != earlier:
        raise InputError(
            f"The run's copy of {source.path} is damaged, and the file has changed since. Start a new run."
        )
    return snapshot
