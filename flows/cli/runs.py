"""`run`, `retry` and `eval`: the flow, in this process."""

import json
import logging
import os
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import EngineError, InputError, RepriseError
from reprise.artifacts.files.disk import keep_reserve
from reprise.artifacts.files.model_files import locate_model_from
from reprise.artifacts.store.runs import Run, sole_writer
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.notices import webhook_url
from reprise.flows.cli.outcome import INTERRUPTED, Outcome
from reprise.flows.cli.services import describe_interfaces, interface_urls
from reprise.flows.recipe_files import SHIPPED, read_recipe
from reprise.flows.runtime.summaries import command_name, describe_failure, describe_run
from reprise.flows.servers.local import Services
from reprise.tasks.checks.preflight import preflight

_FLUSH_SECONDS = 20
_USUAL_RECIPE = "recipe.yaml"


def run(arguments: Namespace) -> Outcome:
    recipe, overrides = arguments.recipe, arguments.overrides
    if recipe and "=" in recipe and not os.path.exists(recipe):  # noqa: PTH110 (Path's may raise)
        recipe, overrides = None, [recipe, *overrides]
    if not recipe and not Path(recipe := _USUAL_RECIPE).is_file():
        raise InputError(f"There is no {recipe} here. Name a recipe, or write one with `reprise init FILE`.")
    preflight(read_recipe(recipe, overrides, Path.cwd()))
    return _run_flow(Workspace.from_environment(), "pipeline", recipe=recipe, overrides=overrides)


def retry(arguments: Namespace) -> Outcome:
    workspace = Workspace.from_environment()
    earlier = workspace.find_run(arguments.run)
    # Tried on a copy that is never saved, so that a mistake changes nothing.
    with sole_writer(earlier.folder):
        earlier.revise(arguments.overrides, Path.cwd(), arguments.from_stage)
    if earlier.record.kind != "image" and all(path.exists() for path in earlier.record.snapshots.values()):
        preflight(earlier.recipe, trains=earlier.record.kind == "pipeline")
    return _run_flow(workspace, "rerun", run=earlier.id, overrides=arguments.overrides, stage=arguments.from_stage)


def evaluate(arguments: Namespace) -> Outcome:
    if not arguments.sets and (arguments.samples is not None or not arguments.recipe):
        raise InputError("Name a data set with --set FILE. A recipe's own sets take `eval.sets.0.samples=N`.")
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


def _run_flow(workspace: Workspace, flow: str, **parameters: Any) -> Outcome:
    webhook_url()
    services = Services(workspace)
    summary = run_here(services, flow, parameters | {"directory": str(Path.cwd())}).summary()
    text = describe_run(summary)
    if summary["state"] == "cancelled":
        return Outcome(summary, text, f"Cancelled. To go on: {command_name()} retry {summary['run']}", INTERRUPTED)
    if summary["failure"]:
        return Outcome(summary, text, describe_failure(summary), summary["failure"]["exit_code"])
    return Outcome(summary | interface_urls(services), f"{text}\n\n{describe_interfaces(services)}")


def run_here(services: Services, flow: str, parameters: dict[str, Any]) -> Run:
    def import_flows() -> None:
        # Prefect reads its settings when it is imported. Its console would show tracebacks.
        os.environ.update(services.client_variables(), PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL")
        import_module("reprise.flows.pipeline")

    keep_reserve(services.workspace.root)
    with services.running(meanwhile=import_flows):
        return _call_flow(flow, parameters)


def _call_flow(flow: str, parameters: dict[str, Any]) -> Run:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    from reprise.flows import pipeline, single_stages
    from reprise.flows.runtime.attempts import on_start

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    started: list[Run] = []
    on_start.set(started.append)
    try:
        getattr(single_stages if flow == "evaluate" else pipeline, flow)(**parameters)
    except BaseException as error:
        if not started:  # else the run's record says what happened
            if isinstance(error, Exception) and not isinstance(error, RepriseError):
                raise EngineError(f"The flow could not start: {error}") from error
            raise
    finally:
        # Logs and task states travel in the background, and the server may stop next.
        APILogWorker.drain_all(timeout=_FLUSH_SECONDS)
        EventsWorker.drain_all(timeout=_FLUSH_SECONDS)
    return started[0]
