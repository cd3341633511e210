"""The Prefect flows that retrain: a recipe goes in, and a model comes out with a verdict. graph.py has the stages."""

from functools import partial
from pathlib import Path

from prefect import flow, runtime

from reprise.artifacts.store.runs import Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.graph import run_stages
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.attempts import FLOW, Ending, attempt, attempt_own_run
from reprise.flows.runtime.reattaching import start_or_continue
from reprise.tasks.base.context import Context
from reprise.tasks.base.series import series_lock


@flow(name=FLOW, persist_result=False)
def pipeline(
    recipe: str = "demo", overrides: list[str] | None = None, directory: str | None = None, series: str | None = None
) -> Ending:
    """Check, image, pool, train, convert, evaluate and promote.

    Args:
        recipe: A recipe file, or the name of a shipped recipe.
        overrides: Changes to the recipe, such as train.steps=20.
        directory: The folder that relative paths start from.
        series: Runs with the same name here take snapshots of their data, never overlap, and are skipped
            when nothing has changed.
    """
    start = Path(directory or ".").absolute()

    def record() -> RunRecord:
        return RunRecord(recipe=read_recipe(recipe, overrides or [], start), series=series or None)

    command = [recipe, overrides or [], str(start), series or None]
    return start_or_continue(record, command, partial(_retrain, is_retry=False))


@flow(name=FLOW, persist_result=False)
def rerun(
    run: str, stage: str | None = None, overrides: list[str] | None = None, directory: str | None = None
) -> Ending:
    """Continue a run. Only what is unfinished, damaged or touched by the overrides is done again.

    Args:
        run: The run's id, or the start of it, as `reprise status` and the plan show it.
        stage: Redo this stage and the later ones, even if nothing has changed. Give a stage that `reprise status`
            shows, such as train or evaluate, or the name of a phase.
        overrides: Changes to its recipe, such as train.steps=400. They stay with the run.
        directory: The folder that relative paths start from.
    """

    def revised(folder: Path) -> Run:
        current = Run.open(folder)
        if runtime.flow_run.id not in current.record.revised_by:
            current.record.revised_by.append(runtime.flow_run.id)
            current.revise(overrides or [], Path(directory or ".").absolute(), stage or None)
        return current

    return attempt(Workspace.from_environment().find_run(run).id, revised, partial(_retrain, is_retry=True))


@flow(name=FLOW, persist_result=False)
def rehearse(record: str) -> Ending:
    """The pipeline on a tiny model, for `reprise rehearse`, which gives the run's record as JSON."""
    return attempt_own_run(lambda: RunRecord.model_validate_json(record), run_stages)


def _retrain(context: Context, *, is_retry: bool) -> None:
    may_skip = not is_retry and not context.run.record.series_digests  # a run of a series that has begun is finished
    with series_lock(context.workspace, context.run, may_skip=may_skip):
        run_stages(context, may_skip=may_skip)
