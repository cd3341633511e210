"""`reprise up`, `deploy` and `down`, and how other commands use the same Prefect and MLflow servers."""

import logging
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.store.runs import SubmittedJob, run_lock
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.webhook import WEBHOOK_VARIABLE, webhook_url
from reprise.engines.pools.backends import release_pools
from reprise.flows.cli.outcome import Outcome
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.outbox import reconcile_pending
from reprise.flows.runtime.summaries import command_name
from reprise.flows.servers.declaration import TEAM_VARIABLE, Schedule, declared_deployments, work_pool
from reprise.flows.servers.local import MLFLOW, PREFECT, QUIET, Services
from reprise.tasks.checks.preflight import preflight

_RECONCILE_SECONDS = 30
_FLUSH_SECONDS = 20


def up(arguments: Namespace) -> Outcome:
    return _start_worker(has_worker=not arguments.no_worker)


def deploy(arguments: Namespace) -> Outcome:
    schedule = Schedule.of(arguments.cron, arguments.timezone)
    name = re.sub(r"[^\w.-]+", "-", arguments.name or Path(arguments.recipe).stem)
    if name in declared_deployments():
        raise InputError(f"`{name}` is one of Reprise's own deployments. Give another with --name.")
    preflight(read_recipe(arguments.recipe, arguments.overrides, Path.cwd()))
    parameters = {"recipe": arguments.recipe, "overrides": arguments.overrides, "series": name if schedule else None}
    return _start_worker(
        name, parameters, schedule, may_replace_another=bool(arguments.name), has_worker=not arguments.no_worker
    )


def down(_: Namespace) -> Outcome:
    services = Services(Workspace.from_environment())
    workspace = services.workspace
    problems: list[str] = []
    with services.lease.held():  # the servers stay until the worker's runs have said how they ended
        services.lease.unpin()
        running = [run.record for run in workspace.all_runs()[0] if run.record.progress.state == "running"]
        services.end_workers_flows(max((each.recipe.recovery.cancel_seconds for each in running), default=0))
        stopped = services.stop(worker_only=True)
        for run in workspace.all_runs()[0]:
            with suppress(InputError), run_lock(run.folder):  # a run whose flow lives keeps its pool
                if job := SubmittedJob.latest(run.folder):
                    job.let_save(run.record.recipe.recovery.cancel_seconds)
                stopped |= release_pools(run.cluster_folder, problems.append)
        if stopped:
            _reconcile(services)
    in_use = services.lease.is_wanted()
    stopped |= services.stop(worker_only=in_use)
    if services.password_files[PREFECT].exists():
        profiles = _users_profiles()
        os.environ.update(QUIET)
        from reprise.flows.servers.prefect_profile import remove_profile

        remove_profile(profiles, services.password(PREFECT))
    text = "Stopped." if stopped else "" if problems else "Nothing was running."
    if in_use:
        stopped, text = False, "A run or `reprise serve` is using the servers. They stop when it ends."
    return Outcome({"stopped": stopped}, text, "\n".join(problems), 1 if problems else 0)


@contextmanager
def running_flows(services: Services, module: str) -> Iterator[None]:
    """Lets this process call the flows of a module, which is imported while the servers start."""

    def import_flows() -> None:
        # Prefect reads its settings when it is imported. Its console would show tracebacks.
        os.environ.update(services.client_variables(), PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL")
        import_module(module)

    with services.running(meanwhile=import_flows):
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        try:
            yield
        finally:
            # Logs and task states are sent in the background, and the server may stop next.
            APILogWorker.drain_all(timeout=_FLUSH_SECONDS)
            EventsWorker.drain_all(timeout=_FLUSH_SECONDS)


def interface_urls(services: Services) -> dict[str, str]:
    return {"prefect_url": services.shown_url(PREFECT), "mlflow_url": services.shown_url(MLFLOW)}


def describe_interfaces(services: Services) -> str:
    stopped = not services.is_running() and (services.is_local(PREFECT) or services.is_local(MLFLOW))
    passwords = {
        server: f"  ({user}the password is in {services.password_files[server]})" if services.is_local(server) else ""
        for server, user in ((PREFECT, ""), (MLFLOW, "any user name; "))
    }
    return "\n".join(
        [
            f"To see the run, start the servers with `{command_name()} up` and open:" if stopped else "Open:",
            f"  Prefect  {services.shown_url(PREFECT).removesuffix(PREFECT.api_path)}{passwords[PREFECT]}",
            f"  MLflow   {services.shown_url(MLFLOW)}{passwords[MLFLOW]}",
        ]
    )


def _start_worker(
    name: str | None = None,
    parameters: Mapping[str, Any] = {},
    schedule: Schedule | None = None,
    *,
    may_replace_another: bool = False,
    has_worker: bool,
) -> Outcome:
    """Leaves the servers and a worker running, with deployments whose relative paths start here."""
    webhook_url()  # refuses a bad address before anything starts
    pool = work_pool()
    services, profiles = Services(Workspace.from_environment()), _users_profiles()
    prefect = "prefect" if command_name() == "reprise" else str(Path(command_name()).with_name("prefect"))
    with services.running():
        os.environ.update(services.client_variables())  # before Prefect is imported, which reads them
        from reprise.flows.runtime import deployments
        from reprise.flows.servers import prefect_profile

        _require_same_variables(services)
        has_worker &= deployments.ensure_work_pool(services.workspace, is_shared=not services.is_local(PREFECT))
        if name and not may_replace_another and (earlier := deployments.deployed_recipe(name)):
            _require_same_recipe(name, earlier, parameters["recipe"])
        deployment = deployments.deploy_all(Path.cwd())
        if name:
            deployment = deployments.deploy_recipe(name, {**parameters, "directory": str(Path.cwd())}, schedule)
        if has_worker:
            services.start_worker()
        reconcile_pending(services.workspace, os.environ)
        if services.is_local(PREFECT):
            is_active = prefect_profile.add_profile(profiles, services.api_url(PREFECT), services.password(PREFECT))
            prefect += "" if is_active else f" --profile {prefect_profile.PROFILE}"
        services.lease.pin()
    text = f"{describe_interfaces(services)}\n\nStart a run: {prefect} deployment run {deployment}"
    data = interface_urls(services) | {"deployment": deployment}
    if not has_worker:
        text += f"\nIt waits for a worker of your own: {prefect} worker start --pool {pool}"
    if schedule:
        data["next_run"] = schedule.next_time().isoformat()
        text += f"\nNext run: {schedule.next_time():%a %Y-%m-%d %H:%M} ({schedule.timezone})"
    return Outcome(data, f"{text}\nStop: {command_name()} down")


def _require_same_variables(services: Services) -> None:
    """With an old value of these, a running worker would silently send its messages or models elsewhere."""
    kept = services.worker_variables()
    for name in (
        (WEBHOOK_VARIABLE, MLFLOW.variable, PREFECT.variable, "MLFLOW_EXPERIMENT_NAME", TEAM_VARIABLE) if kept else ()
    ):
        given = os.environ.get(name, "").rstrip("/")
        if given != kept.get(name, "").rstrip("/") and (given or name == TEAM_VARIABLE):
            raise InputError(
                f"The worker that is running was started with another {name}, and would go on using that. "
                f"Run `{command_name()} down` first, which also cancels its runs."
            )


def _require_same_recipe(name: str, deployed: Mapping[str, Any], recipe: str) -> None:
    """Many projects call their recipe recipe.yaml, and one must not silently replace another's deployment."""
    before = Path(deployed.get("directory") or ".", Path(deployed.get("recipe") or "").expanduser())
    if before.is_file() and before.resolve() != Path(recipe).expanduser().resolve():
        raise InputError(
            f"The deployment `{name}` runs {before}. Give this recipe another name with --name, "
            f"or replace that one with --name {name}."
        )


def _reconcile(services: Services) -> None:
    """Records how the worker's runs ended, since the processes that would do so have ended with the worker."""
    if any(services.workspace.unsettled.glob("*.json")):
        with suppress(RepriseError), services.running():
            if reconciler := reconcile_pending(services.workspace, os.environ | services.client_variables()):
                with suppress(TimeoutExpired):
                    reconciler.wait(_RECONCILE_SECONDS)
                reconciler.kill()


def _users_profiles() -> Path:
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect")
    return Path(os.environ.get("PREFECT_PROFILES_PATH") or home / "profiles.toml").expanduser()
