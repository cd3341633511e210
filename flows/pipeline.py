"""The Prefect flows that retrain: a recipe goes in, and a model comes out with a verdict. graph.py has the stages."""

from functools import partial
from pathlib import Path

from prefect import flow, runtime

from reprise.artifacts.formats.sweeps import Sweep
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.graph import run_stages
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.attempts import FLOW, Ending, attempt, attempt_own_run
from reprise.flows.runtime.labels import labelled
from reprise.flows.runtime.reattaching import start_or_continue
from reprise.flows.sweeps.plans import plan_sweep
from reprise.flows.sweeps.trials import require_outside_a_live_sweep, run_sweep
from reprise.tasks.base.context import Context
from reprise.tasks.base.forks import forked_record, keep_checkpoint
from reprise.tasks.base.series import series_lock


@flow(name=FLOW, persist_result=False)
def pipeline(
    recipe: str = "demo",
    overrides: list[str] | None = None,
    directory: str | None = None,
    series: str | None = None,
    name: str | None = None,
    tags: list[str] | None = None,
    note: str | None = None,
    trial: bool = False,
) -> Ending:
    """Check, image, pool, train, convert, evaluate and promote.

    Args:
        recipe: A recipe file, or the name of a shipped recipe.
        overrides: Changes to the recipe, such as train.steps=20.
        directory: The folder that relative paths start from.
        series: Runs with the same name here take snapshots of their data, never overlap, and are skipped
            when nothing has changed.
        name: A name for the run, which commands take in place of its id.
        tags: Each is KEY or KEY=VALUE.
        note: Why the run is made.
        trial: End after the evaluation, and register nothing. A trial is of no series.
    """
    start = Path(directory or ".").absolute()

    def record() -> RunRecord:
        new = RunRecord(recipe=read_recipe(recipe, overrides or [], start), series=None if trial else series or None)
        return labelled(new, name, tags, note, trial)

    command = [recipe, overrides or [], str(start), series or None]
    return start_or_continue(record, command, partial(_retrain, is_retry=False))


@flow(name=FLOW, persist_result=False)
def fork(
    run: str,
    step: int | None = None,
    phase: str | None = None,
    overrides: list[str] | None = None,
    directory: str | None = None,
    name: str | None = None,
    tags: list[str] | None = None,
    note: str | None = None,
    trial: bool = False,
) -> Ending:
    """Start a new run from a checkpoint of another, with other settings.

    Args:
        run: The id or the name of the run to fork.
        step: The checkpoint's step. By default, the newest that is kept.
        phase: The checkpoint's phase. By default, the last that has begun.
        overrides: Changes to its recipe, such as train.optimizer.learning_rate=1e-6.
        directory: The folder that relative paths start from.
        name: A name for the new run.
        tags: Each is KEY or KEY=VALUE.
        note: Why the run is made.
        trial: End after the evaluation, and register nothing.
    """
    start = Path(directory or ".").absolute()

    def record() -> RunRecord:
        new = forked_record(Workspace.from_environment().find_run(run), phase, step, overrides or [], start)
        return labelled(new, name, tags, note, trial)

    return start_or_continue(record, [run, step, phase, overrides or [], str(start)], partial(_retrain, is_retry=False))


@flow(name=FLOW, persist_result=False)
def sweep(
    over: list[str],
    recipe: str = "demo",
    seeds: list[int] | None = None,
    trials: int | None = None,
    stop_early: bool = True,
    overrides: list[str] | None = None,
    directory: str | None = None,
    name: str | None = None,
    tags: list[str] | None = None,
    note: str | None = None,
    trial: bool = False,
) -> Ending:
    """Train a recipe with many settings, and send the best on validation through the gate.

    Args:
        over: Each is KEY=A,B,C for a list, or KEY=LOW:HIGH or KEY=LOW:HIGH:log for a range.
        recipe: A recipe file, or the name of a shipped recipe.
        seeds: Each setting is trained with each. By default, the recipe's.
        trials: How many settings to try. By default, the whole grid, or 10 if there is a range.
        stop_early: End a trial that falls below the median on validation.
        overrides: Changes to the recipe for all trials, such as train.steps=20.
        directory: The folder that relative paths start from.
        name: A name for the sweep.
        tags: Each is KEY or KEY=VALUE. The trials get them too.
        note: Why the sweep is made.
        trial: Only evaluate the winner, and register nothing.
    """
    start = Path(directory or ".").absolute()

    def record() -> RunRecord:
        base = read_recipe(recipe, overrides or [], start)
        plan = plan_sweep(base, over, seeds or [], trials, stop_early, start)
        return labelled(RunRecord(kind="sweep", recipe=base, sweep=Sweep(plan=plan)), name, tags, note, trial)

    return start_or_continue(record, [recipe, overrides or [], str(start), over], partial(_retrain, is_retry=False))


@flow(name=FLOW, persist_result=False)
def rerun(
    run: str,
    stage: str | None = None,
    overrides: list[str] | None = None,
    directory: str | None = None,
    promote: bool = False,
) -> Ending:
    """Continue a run. Only what is unfinished, damaged or touched by the overrides is done again.

    Args:
        run: The run's id, or the start of it, as `reprise status` and the plan show it.
        stage: Redo this stage and the later ones, even if nothing has changed. Give a stage that `reprise status`
            shows, such as train or evaluate, or the name of a phase.
        overrides: Changes to its recipe, such as train.steps=400. They stay with the run.
        directory: The folder that relative paths start from.
        promote: Send a trial through the gate. It is no trial from then on.
    """

    def revised(folder: Path) -> Run:
        current = Run.open(folder)
        require_outside_a_live_sweep(current)
        if runtime.flow_run.id not in current.record.revised_by:
            current.record.revised_by.append(runtime.flow_run.id)
            current.revise(overrides or [], Path(directory or ".").absolute(), stage or None)
            current.record.is_trial &= not promote
        return current

    return attempt(
        Workspace.from_environment().find_run(run).id, revised, partial(_retrain, is_retry=True, may_train=not promote)
    )


@flow(name=FLOW, persist_result=False)
def rehearse(record: str) -> Ending:
    """The pipeline on a tiny model, for `reprise rehearse`, which gives the run's record as JSON."""
    return attempt_own_run(lambda: RunRecord.model_validate_json(record), run_stages)


def _retrain(context: Context, *, is_retry: bool, may_train: bool = True) -> None:
    context.shared.may_train = may_train
    if context.run.record.sweep:
        return run_sweep(context)
    keep_checkpoint(context.run)
    may_skip = not is_retry and not context.run.record.series_digests  # a run of a series that has begun is finished
    with series_lock(context.workspace, context.run, may_skip=may_skip):
        run_stages(context, may_skip=may_skip)
