"""The flows that retrain: one recipe goes in, and a model comes out with a verdict."""

from pathlib import Path
from typing import TYPE_CHECKING

from prefect import flow, runtime

from reprise.artifacts.formats.outputs import Inputs
from reprise.artifacts.report.text import plan_markdown
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.pools.base import Demand
from reprise.flows.graph import check_phases, run_phases
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.attempts import FLOW, Ending, attempt, new_run, note_recipe
from reprise.flows.runtime.reattaching import start_or_continue
from reprise.flows.runtime.series import alone_in_its_series
from reprise.flows.runtime.starting_point import fixing_the_start
from reprise.flows.single_stages import SINGLE_STAGES
from reprise.tasks.base.context import Context, Result
from reprise.tasks.checks.harness_tasks import load_harness_tasks
from reprise.tasks.image import Image
from reprise.tasks.pool import Pool
from reprise.tasks.promote import Promote
from reprise.tasks.publish import Publish, require_storage
from reprise.tasks.rehearsal import ComparedConvert, DrilledTrain, Judge, MakeTinyModels, TryReward
from reprise.tasks.rivals import rivals_responses

if TYPE_CHECKING:
    from reprise.engines.evaluation.harness import Harness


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
    return start_or_continue(
        record, command, lambda context: _retrain(context, may_skip=not context.run.record.essence)
    )


@flow(name=FLOW, persist_result=False)
def rerun(
    run: str, stage: str | None = None, overrides: list[str] | None = None, directory: str | None = None
) -> Ending:
    """Continue a run. Only what is unfinished, damaged or touched by the overrides is done again.

    Args:
        run: The run's id, or the start of it, as `reprise status` and the plan show it.
        stage: Redo this stage and the later ones, even if nothing has changed. One of check, image, pool, train,
            convert, evaluate and promote, or the name of a phase.
        overrides: Changes to its recipe, such as train.steps=400. They stay with the run.
        directory: The folder that relative paths start from.
    """

    def revised(folder: Path) -> Run:
        current = Run.open(folder)
        if runtime.flow_run.id not in current.record.revised_by:
            current.record.revised_by.append(runtime.flow_run.id)
            current.revise(overrides or [], Path(directory or ".").absolute(), stage or None)
        return current

    def work(context: Context) -> None:
        if (kind := context.run.record.kind) in SINGLE_STAGES:
            return SINGLE_STAGES[kind](context)
        _retrain(context, may_skip=False)

    return attempt(Workspace.from_environment().find_run(run).id, revised, work)


@flow(name=FLOW, persist_result=False)
def rehearse(record: str) -> Ending:
    """The pipeline on a tiny twin, for `reprise rehearse`, which gives the run's record as JSON."""
    return attempt(*new_run(lambda: RunRecord.model_validate_json(record)), _rehearse)


def _retrain(context: Context, *, may_skip: bool) -> None:
    run = context.run
    with alone_in_its_series(context.workspace, run, may_skip=may_skip):
        checked, tasks = _check(context, may_skip=may_skip)
        with Pool(context, Image(context).run().output) as pool:
            exported, model, exam, scored = run_phases(context, pool, checked, tasks)
            rivals = rivals_responses(context, pool, exam, scored, model)
        if run.recipe.storage.uri:
            Publish(context, exported).run()
        Promote(context, exported, scored, rivals).run()


def _rehearse(context: Context) -> None:
    """The image comes first, since it takes torch to make the weights that the check reads."""
    environment, rehearsal = Image(context).run().output, context.run.record.rehearsal
    assert rehearsal
    TryReward(context, environment, rehearsal).run()
    MakeTinyModels(context, environment, rehearsal).run()
    checked, tasks = _check(context, may_skip=False)
    with Pool(context, environment) as pool:
        scored = run_phases(context, pool, checked, tasks, DrilledTrain, ComparedConvert).scored
    Judge(context, scored).run()


def _check(context: Context, *, may_skip: bool) -> "tuple[list[Result[Inputs]], list[Harness]]":
    run = context.run
    with fixing_the_start(context, may_skip=may_skip):
        checked = check_phases(context)
    note_recipe(context)
    inputs = [each.output for each in checked]
    context.board.show_markdown("plan", plan_markdown(run.id, run.recipe, inputs, Demand.of(run.recipe).devices))
    require_storage(context)
    return checked, load_harness_tasks(run.recipe, inputs[-1])
