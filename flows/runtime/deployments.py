"""Registers the deployments that prefect.yaml declares, and a copy of the pipeline's for a user's recipe."""

import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import httpx
from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate, WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.filters import (
    FlowRunFilter,
    FlowRunFilterState,
    FlowRunFilterStateName,
    WorkPoolFilter,
    WorkPoolFilterName,
)
from prefect.client.schemas.objects import WorkerStatus, WorkPool
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.utilities.callables import parameter_schema
from prefect.workers.process import ProcessWorker

from reprise.artifacts.errors import InputError
from reprise.artifacts.faults import service_error, status_of
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.runtime.attempts import FLOW, run_id_of
from reprise.flows.servers.declaration import (
    PIPELINE,
    TEAM_VARIABLE,
    Schedule,
    declared_deployments,
    deployment_name,
    team,
    work_pool,
)

_OWNER = re.compile(r"Reprise's workspace (\w+)")
_RUNS_LOOKED_AT = 200


def ensure_work_pool(workspace: Workspace, is_shared: bool) -> bool:
    """Tells whether its runs are processes, so that this machine can be a worker of it."""
    with _client() as client:
        if pool := _work_pool(client):
            if is_shared:
                _require_ours(client, pool, workspace)
            if not pool.description:
                client.update_work_pool(pool.name, WorkPoolUpdate(description=_mark_of(workspace)))
            return pool.type == ProcessWorker.type
        template = ProcessWorker.get_default_base_job_template()
        new = WorkPoolCreate(
            name=work_pool(), type=ProcessWorker.type, base_job_template=template, description=_mark_of(workspace)
        )
        with suppress(ObjectAlreadyExists):
            client.create_work_pool(new)
        return True


def describe_access(workspace: Workspace) -> str:
    """Raises InputError unless this user may record flows, and the work pool is theirs."""
    with _client() as client:
        client.create_flow_from_name(FLOW)
        if not (pool := _work_pool(client)):
            return f"The work pool `{work_pool()}` is not there yet"
        _require_ours(client, pool, workspace)
        online = sum(each.status == WorkerStatus.ONLINE for each in client.read_workers_for_work_pool(pool.name))
        return f"The {pool.type} work pool `{pool.name}` has {online} worker(s) online"


def deploy_all(directory: Path) -> str:
    """What users have added to them in Prefect stays. Gives the pipeline's name for `prefect deployment run`."""
    with _client() as client:
        names = {name: _deploy(client, name, name, {"directory": str(directory)}) for name in declared_deployments()}
    return names[PIPELINE]


def deployed_recipe(name: str) -> Mapping[str, Any] | None:
    """The parameters of the deployment that has this name now."""
    with _client() as client, suppress(ObjectNotFound):
        return client.read_deployment_by_name(f"{FLOW}/{deployment_name(name)}").parameters
    return None


def deploy_recipe(name: str, parameters: Mapping[str, Any], schedule: Schedule | None) -> str:
    """It replaces an earlier one of that name, with its schedule."""
    crons = [CronSchedule(cron=schedule.cron, timezone=schedule.timezone)] if schedule else []
    with _client() as client:
        return _deploy(client, PIPELINE, name, parameters, [DeploymentScheduleCreate(schedule=each) for each in crons])


def _deploy(
    client: SyncPrefectClient,
    declared_name: str,
    name: str,
    parameters: Mapping[str, Any],
    schedules: list[DeploymentScheduleCreate] | None = None,
) -> str:
    """Not through `prefect deploy`, which would expand {{ }} in the user's text."""
    declared = declared_deployments()[declared_name]
    module, _, function = declared["entrypoint"].rpartition(".")
    flow: Flow[..., Any] = getattr(import_module(module), function)
    name = deployment_name(name)
    full_name = f"{flow.name}/{name}"
    if schedules is None:
        with suppress(ObjectNotFound):
            earlier = client.read_deployment_by_name(full_name)
            known = {key: value for key, value in earlier.parameters.items() if key in flow.parameters.properties}
            update = DeploymentUpdate(
                entrypoint=declared["entrypoint"],
                parameters={**known, **parameters},
                parameter_openapi_schema=parameter_schema(flow.fn).model_dump_for_openapi(),
            )
            client.update_deployment(earlier.id, update)
            return full_name
    client.create_deployment(
        client.create_flow_from_name(flow.name),
        name,
        description=declared["description"],
        entrypoint=declared["entrypoint"],
        work_pool_name=work_pool(),
        parameters=dict(parameters),
        parameter_openapi_schema=parameter_schema(flow.fn).model_dump_for_openapi(),
        schedules=schedules or [],
        pull_steps=[],
    )
    return full_name


@contextmanager
def _client() -> Iterator[SyncPrefectClient]:
    try:
        with get_client(sync_client=True) as client:
            yield client
    except httpx.HTTPError as error:
        cause = f"HTTP {status}" if (status := status_of(error)) else type(error).__name__
        advice = "Set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Prefect Cloud, for a user who may deploy."
        raise service_error(f"Prefect did not take a request ({cause}).", error, advice) from None


def _work_pool(client: SyncPrefectClient) -> WorkPool | None:
    with suppress(ObjectNotFound):
        return client.read_work_pool(work_pool())
    return None


def _mark_of(workspace: Workspace) -> str:
    return f"Reprise's workspace {workspace.id}, on {socket.gethostname()}."


def _require_ours(client: SyncPrefectClient, pool: WorkPool, workspace: Workspace) -> None:
    """Two workspaces in one pool would take each other's runs. Whoever names a team has settled whose it is."""
    if team():
        return
    if marked := _OWNER.search(pool.description or ""):
        is_ours = marked[1] == workspace.id
    else:  # made by hand, or by an earlier release
        runs = client.read_flow_runs(
            work_pool_filter=WorkPoolFilter(name=WorkPoolFilterName(any_=[pool.name])),
            flow_run_filter=FlowRunFilter(state=FlowRunFilterState(name=FlowRunFilterStateName(any_=["Completed"]))),
            sort=FlowRunSort.START_TIME_DESC,
            limit=_RUNS_LOOKED_AT,
        )
        is_ours = not runs or any((workspace.runs / run_id_of(each.id)).exists() for each in runs)
    if not is_ours:
        raise InputError(
            f"On this Prefect server, the work pool `{pool.name}` and its deployments belong to another workspace. "
            f"Set {TEAM_VARIABLE} to your team's name, which gives it a pool and deployments of its own."
        )
