"""Registers the deployment that prefect.yaml declares, or a copy of it for a user's recipe."""

import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from prefect import get_client
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists
from prefect.workers.process import ProcessWorker

from reprise.artifacts.errors import EngineError
from reprise.flows.services import WORK_POOL

_DECLARATION = Path(__file__).with_name("prefect.yaml")
_DEPLOY_SECONDS = 180


def deploy(parameters: dict[str, Any], name: str | None = None) -> str:
    """Gives the name that `prefect deployment run` takes."""
    project = yaml.safe_load(_DECLARATION.read_text())
    (declared,) = project["deployments"]
    declared["name"] = name or declared["name"]
    full_name = f"{project['name']}/{declared['name']}"
    with get_client(sync_client=True) as client:
        with suppress(ObjectAlreadyExists):
            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(WorkPoolCreate(name=WORK_POOL, type=ProcessWorker.type, base_job_template=template))
        _prefect_deploy(project)
        # Not through the file, in which Prefect would expand {{ }} in the user's text.
        update = DeploymentUpdate(parameters=declared["parameters"] | parameters)
        client.update_deployment(client.read_deployment_by_name(full_name).id, update)
    return full_name


def _prefect_deploy(project: dict[str, Any]) -> None:
    # In an empty folder: Prefect imports from the working directory first, and reads settings there.
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / _DECLARATION.name).write_text(yaml.safe_dump(project))
        command = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_DEPLOY_SECONDS)
    if done.returncode != 0:
        raise EngineError(f"`prefect deploy` failed: {(done.stdout + done.stderr).strip()[-1000:]}")
