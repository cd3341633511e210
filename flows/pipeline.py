"""The flow: one recipe goes in, and a model comes out with a verdict."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import flow, get_run_logger, runtime

from reprise.artifacts.code import store_code
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.runs import RECORD, Progress, Run, RunRecord, sole_writer
from reprise.artifacts.tracking import TrackedRun, Tracker
from reprise.artifacts.workspace import Workspace
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.check import Check
from reprise.tasks.convert import Convert
from reprise.tasks.evaluate import Evaluate
from reprise.tasks.image import Image
from reprise.tasks.pool import Pool
from reprise.tasks.progress import say, warn
from reprise.tasks.promote import Promote
from reprise.tasks.stage import Context, describe_failure, state_after
from reprise.tasks.train import Train

on_start: ContextVar[Callable[[Run], None]] = ContextVar("on_start", default=lambda _: None)
"""Tells a caller in this process which run it is, since a flow that fails returns nothing."""


def run_id_of(flow_run: UUID | str) -> str:
    """The end of the id, because its start is a time stamp."""
    return UUID(str(flow_run)).hex[-12:]


@flow(name="reprise", persist_result=False)
def pipeline(
    recipe: str = "demo",
    overrides: list[str] | None = None,
    directory: str | None = None,
    run: str | None = None,
    from_stage: str | None = None,
) -> dict[str, Any]:
    """Check, image, pool, train, convert, evaluate and promote.

    Args:
        recipe: A recipe file, or the name of a shipped recipe.
        overrides: Changes to the recipe, such as train.steps=20.
        directory: The folder that relative paths start from.
        run: An earlier run to continue, with its own recipe. Finished stages are reused.
        from_stage: With `run`, redo this stage and the later ones.
    """
    workspace, start = Workspace.from_environment(), Path(directory or ".").absolute()
    folder = workspace.find_run(run).folder if run else workspace.runs / run_id_of(runtime.flow_run.id)
    # Retry in the UI starts this function again with the same id, and finds the record there.
    is_new = not (folder / RECORD).exists()
    record = RunRecord(recipe=read_recipe(recipe, overrides or [], start)) if is_new else None
    with sole_writer(folder):
        current = Run(folder, record) if record else Run.open(folder)
        if run and runtime.flow_run.id not in current.record.revised_by:
            current.record.revised_by.append(runtime.flow_run.id)
            current.revise(overrides or [], start, from_stage)
        _attempt(workspace, current)
        return current.summary()


def _attempt(workspace: Workspace, run: Run) -> None:
    if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
        raise InputError("MLFLOW_TRACKING_URI is not set. Set it for the worker, or use the worker of `reprise up`.")
    tracker = Tracker(uri, partial(warn, "mlflow"))
    tracked = TrackedRun(tracker, name=run.id, identity=run.id)
    progress = run.record.progress = Progress()
    run.save()
    say("run", f"{run.id}, in {run.folder}")
    try:
        on_start.get()(run)
        tracked.set_state("running")
        # Tags, because a retry can change the recipe and MLflow's parameters cannot change.
        tracked.set_tags(flatten({"recipe": run.record.recipe.model_dump(mode="json"), "reprise.folder": run.folder}))
        _stages(Context(workspace, run, store_code(workspace), tracker, tracked))
        progress.state = "completed"
    except BaseException as error:
        progress.state = state_after(error)
        if isinstance(error, Exception) and progress.failure is None:
            progress.failure = describe_failure(error, stage=None)
        if failure := progress.failure:
            get_run_logger().error("%s", failure.message + (f"\nLog: {failure.log}" if failure.log else ""))
        raise
    finally:
        run.save()
        tracked.log_file(run.folder / RECORD)
        tracked.set_state(progress.state)
        if not tracker.flush():
            warn("mlflow", f"the record is incomplete. `reprise retry {run.id}` sends the stages' results again.")


def _stages(context: Context) -> None:
    checked = Check(context).run()
    environment = Image(context).run().output
    with Pool(context, environment) as pool:
        trained = Train(context, pool, checked).run()
        exported = Convert(context, pool, checked.output.model, trained).run()
        scored = Evaluate(context, pool, checked, exported, trained.output.precision).run()
    Promote(context, exported, scored).run()
