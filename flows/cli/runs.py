"""`run`, `retry`, `fork`, `sweep`, `promote`, `eval` and `rehearse`: each runs a Prefect flow in this process."""

import json
import logging
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import EngineError, InputError, RepriseError
from reprise.artifacts.files.disk import keep_reserve
from reprise.artifacts.files.model_files import locate_model_from
from reprise.artifacts.formats.checkpoints import Checkpoints
from reprise.artifacts.store.results import phases_of
from reprise.artifacts.store.runs import Run, RunRecord, run_lock
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.webhook import webhook_url
from reprise.flows.cli.outcome import INTERRUPTED, Outcome
from reprise.flows.cli.services import describe_interfaces, interface_urls, running_flows
from reprise.flows.recipe_files import SHIPPED, read_recipe
from reprise.flows.runtime.labels import labelled
from reprise.flows.runtime.summaries import Summary, command_name, describe_failure, describe_run
from reprise.flows.servers.local import Services
from reprise.flows.sweeps.plans import plan_sweep
from reprise.tasks.base.forks import forked_record
from reprise.tasks.base.input_digests import changed_inputs
from reprise.tasks.checks.preflight import preflight

_DEFAULT_RECIPE = "recipe.yaml"


def run(arguments: Namespace) -> Outcome:
    recipe, overrides = _recipe_file(arguments), arguments.overrides
    record = RunRecord(recipe=read_recipe(recipe, overrides, Path.cwd()))
    labels = _labels(arguments, record)
    preflight(record.recipe)
    return _run_flow(Workspace.from_environment(), "pipeline", recipe=recipe, overrides=overrides, **labels)


def fork(arguments: Namespace) -> Outcome:
    workspace, overrides = Workspace.from_environment(), arguments.overrides
    parent = workspace.find_result(arguments.run)
    record = forked_record(parent, arguments.phase, arguments.step, overrides, Path.cwd())
    labels, place = _labels(arguments, record), {"step": arguments.step, "phase": arguments.phase}
    preflight(Run(parent.folder, record).recipe)
    return _run_flow(workspace, "fork", run=parent.id, overrides=overrides, **place, **labels)


def sweep(arguments: Namespace) -> Outcome:
    recipe, overrides = _recipe_file(arguments), arguments.overrides
    record = RunRecord(recipe=read_recipe(recipe, overrides, Path.cwd()))
    if not re.fullmatch(r"(\d{1,10}(,\d{1,10})*)?", seeds := arguments.seeds.replace(" ", "")):
        raise InputError(f"--seeds is `{arguments.seeds}`. Give numbers and commas, as in 0,1,2.")
    search = {"over": arguments.over, "seeds": [int(each) for each in seeds.split(",") if each]}
    search |= {"trials": arguments.trials, "stop_early": not arguments.no_early_stop}
    labels = _labels(arguments, record)
    plan_sweep(record.recipe, start=Path.cwd(), **search)
    return _run_flow(Workspace.from_environment(), "sweep", recipe=recipe, overrides=overrides, **search, **labels)


def promote(arguments: Namespace) -> Outcome:
    workspace = Workspace.from_environment()
    chosen = workspace.find_result(arguments.run)
    if other := [each for each in arguments.overrides if not each.startswith(("promote", "storage"))]:
        raise InputError(f"`{other[0]}` is no setting of `promote` or `storage`. Change it with `reprise retry` first.")
    trained = chosen.summary()["stages"].get("train", {})
    if chosen.record.kind != "pipeline" or trained.get("state") != "completed":
        raise InputError(f"Run {chosen.id} has not finished training. Retry it first, or name another.")
    if not (folder := phases_of(chosen)[-1].folder("train")) or not Checkpoints(folder).root.exists():
        raise InputError(f"`reprise gc` has removed the model of run {chosen.id}. A retry would train it again.")
    if changes := changed_inputs(workspace, chosen.record, chosen.record.inputs):
        raise InputError(f"Since run {chosen.id} trained, {' and '.join(changes)} changed. Undo that, or train again.")
    with run_lock(chosen.folder):  # on a copy, as for a retry
        chosen.revise(arguments.overrides, Path.cwd(), None)
    return _run_flow(workspace, "rerun", run=chosen.id, overrides=arguments.overrides, promote=True)


def _recipe_file(arguments: Namespace) -> str:
    if not (recipe := arguments.recipe) and not Path(recipe := _DEFAULT_RECIPE).is_file():
        raise InputError(f"There is no {recipe} here. Name a recipe, or write one with `reprise init FILE`.")
    return recipe


def _labels(arguments: Namespace, record: RunRecord) -> dict[str, Any]:
    """As the flows' parameters. Bad ones are refused here, before any server starts."""
    given = {name: getattr(arguments, name) for name in ("name", "tags", "note", "trial")}
    checked = labelled(record, **given)
    return given | {"note": checked.note, "tags": [f"{key}={value}" for key, value in checked.tags.items()]}


def retry(arguments: Namespace) -> Outcome:
    workspace = Workspace.from_environment()
    earlier = workspace.find_run(arguments.run)
    # Tried on a copy that is never saved, so that a mistake changes nothing.
    with run_lock(earlier.folder):
        earlier.revise(arguments.overrides, Path.cwd(), arguments.from_stage)
    if earlier.record.kind != "image" and all(path.exists() for path in earlier.record.snapshots.values()):
        preflight(earlier.recipe, trains=earlier.record.kind != "evaluate")
    return _run_flow(workspace, "rerun", run=earlier.id, overrides=arguments.overrides, stage=arguments.from_stage)


def evaluate(arguments: Namespace) -> Outcome:
    if not arguments.sets and (arguments.samples is not None or not arguments.recipe):
        raise InputError("Name a data set with --set FILE. To sample a recipe's own sets, use `eval.sets.0.samples=N`.")
    recipe, overrides = arguments.recipe or str(SHIPPED / "parts/eval-only.yaml"), []
    if baseline := arguments.baseline or (None if arguments.recipe else arguments.model):
        overrides += [f"model.path={baseline}", "model.start_from=base"]
    if arguments.sets:
        samples = {} if arguments.samples is None else {"samples": arguments.samples}
        sets = [{"path": path, **samples} for path in arguments.sets]
        overrides.append(f"eval.sets={json.dumps(sets, ensure_ascii=False)}")
    overrides += arguments.overrides
    preflight(read_recipe(recipe, overrides, Path.cwd()).without_training(), trains=False)
    locate_model_from(Path.cwd(), arguments.model, config_only=True)
    workspace = Workspace.from_environment()
    return _run_flow(workspace, "evaluate", model=arguments.model, recipe=recipe, overrides=overrides)


def rehearse(arguments: Namespace) -> Outcome:
    from reprise.engines.rehearsal.layout import Room
    from reprise.flows.runtime.rehearsals import isolated_workspace, rehearsal_summary, remove_old_rehearsals
    from reprise.tasks.checks.full_size import plan_rehearsal

    recipe = read_recipe(arguments.recipe, arguments.overrides, Path.cwd())
    with isolated_workspace(Workspace.from_environment()) as workspace:
        logging.getLogger("reprise").info("%-9s %s", "rehearse", "checking the real recipe and all its rows")
        rehearsal, small = plan_rehearsal(recipe, workspace, Room.here(patient=arguments.keep_degrees))
        record = RunRecord(kind="rehearsal", recipe=small, rehearsal=rehearsal)
        summary = rehearsal_summary(_call_flow(Services(workspace), "rehearse", record=record.model_dump_json()))
        remove_old_rehearsals(workspace)
    return _unfinished(summary, "Cancelled.") or Outcome(summary, describe_run(summary))


def _run_flow(workspace: Workspace, flow: str, **parameters: Any) -> Outcome:
    webhook_url()  # refuses a bad address before anything starts
    services = Services(workspace)
    summary = _call_flow(services, flow, **parameters, directory=str(Path.cwd())).summary()
    if outcome := _unfinished(summary, f"Cancelled. To go on: {command_name()} retry {summary['run']}"):
        return outcome
    return Outcome(summary | interface_urls(services), f"{describe_run(summary)}\n\n{describe_interfaces(services)}")


def _unfinished(summary: Summary, cancelled: str) -> Outcome | None:
    """The outcome of a run that was cancelled or has failed."""
    if summary["state"] == "cancelled":
        return Outcome(summary, describe_run(summary), cancelled, INTERRUPTED)
    if summary["failure"]:
        return Outcome(summary, describe_run(summary), describe_failure(summary), summary["failure"]["exit_code"])
    return None


def _call_flow(services: Services, flow: str, **parameters: Any) -> Run:
    keep_reserve(services.workspace.root)
    started: list[Run] = []
    with running_flows(services, "reprise.flows.pipeline"):
        from reprise.flows import pipeline, single_stages
        from reprise.flows.runtime.attempts import on_start

        on_start.set(started.append)
        try:
            getattr(single_stages if flow == "evaluate" else pipeline, flow)(**parameters)
        except BaseException as error:
            if not started:  # once it has started, the run's record says what happened
                if isinstance(error, Exception) and not isinstance(error, RepriseError):
                    raise EngineError(f"The flow could not start: {error}") from error
                raise
    return started[0]
