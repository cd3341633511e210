"""Registers the deployments that prefect.yaml declares, and a copy of the pipeline's for a user's recipe."""

from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate, WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.utilities.callables import parameter_schema
from prefect.workers.process import ProcessWorker

from reprise.flows.runtime.attempts import FLOW
from reprise.flows.servers.declaration import PIPELINE, Schedule, declared_deployments
from reprise.flows.servers.local import WORK_POOL


def deploy_all(directory: Path) -> str:
    """What users have added to them in Prefect stays. Gives the pipeline's name for `prefect deployment run`."""
    with get_client(sync_client=True) as client:
        with suppress(ObjectAlreadyExists):
            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(WorkPoolCreate(name=WORK_POOL, type=ProcessWorker.type, base_job_template=template))
        names = {name: _deploy(client, name, name, {"directory": str(directory)}) for name in declared_deployments()}
    return names[PIPELINE]


def deployed_recipe(name: str) -> Mapping[str, Any] | None:
    """The parameters of the deployment that has this name now."""
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        return client.read_deployment_by_name(f"{FLOW}/{name}").parameters
    return None


def deploy_recipe(name: str, parameters: Mapping[str, Any], schedule: Schedule | None) -> str:
    """It replaces an earlier one of that name, with its schedule."""
    crons = [CronSchedule(cron=schedule.cron, timezone=schedule.timezone)] if schedule else []
    with get_client(sync_client=True) as client:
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
        work_pool_name=declared["work_pool"]["name"],
        parameters=dict(parameters),
        parameter_openapi_schema=parameter_schema(flow.fn).model_dump_for_openapi(),
        schedules=schedules or [],
        pull_steps=[],
    )
    return full_name
