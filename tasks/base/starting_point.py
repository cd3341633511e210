"""Pins and records what a run starts from, so that retries get the same: data, model commits and the champion."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import yaml

from reprise.artifacts.data.readers.locating import folder_of
from reprise.artifacts.data.sets.snapshots import is_intact, take_snapshot
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.files.model_files import current_commit
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.recipe.sections.data import BUILT_IN_PREFIX, Source
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.store.runs import StartingPoint
from reprise.artifacts.tracking.registry import CHAMPION, Registry, weights_of
from reprise.artifacts.tracking.server import mlflow_errors
from reprise.tasks.base.context import Context
from reprise.tasks.base.input_digests import input_digests
from reprise.tasks.base.prefect_ui import log_info, log_warning
from reprise.tasks.base.series import require_changes, series_digests_of


@contextmanager
def pinned_inputs(context: Context, *, may_skip: bool) -> Iterator[None]:
    """Pins the inputs. If the block raises, they are unpinned, so that a retry reads the file that the user fixed."""
    run, record = context.run, context.run.record
    before = dict(record.snapshots), record.champion, record.series_digests, dict(record.commits)
    copies = record.snapshots
    try:
        context.with_retries("run", partial(_pin, context))
        if record.series and may_skip:
            log_info("run", require_changes(context.workspace, run))
        yield
    except BaseException:
        record.snapshots, record.champion, record.series_digests, record.commits = before
        if failure := record.progress.failure:
            for source in record.recipe.sources:
                if snapshot := copies.get(source.selection):
                    original = source.path if source.is_one_file else folder_of(source.path)
                    failure.message = failure.message.replace(str(snapshot), original)
        raise
    run.save()


def note_recipe(context: Context) -> None:
    """Stores the recipe as it is run, and the digests of the files that it names."""
    if (record := context.run.record).kind in ("pipeline", "evaluate", "sweep"):
        record.inputs = input_digests(context.workspace, record)
        context.run.save()
    settings, file = context.run.recipe.model_dump(mode="json"), context.recipe_file
    write_text(file, without_secrets(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)))
    context.pipeline_run.log_file(file)
    # Tags, because a retry can change the recipe and MLflow's parameters cannot change.
    context.pipeline_run.set_tags(flatten({"recipe": settings}))


def _pin(context: Context) -> None:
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
        record.series_digests = record.series_digests or series_digests_of(context.workspace, context.run)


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
