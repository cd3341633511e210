"""The pool stage: a lease on a Ray cluster, taken by the first stage that must run, and the check of its devices."""

import secrets
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.model_files import locate_model
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.outputs import Cluster, Environment
from reprise.engines.doctor.examination import REPORT, doctor_job, examine, model_on_disk
from reprise.engines.pools.base import Demand, RayPool
from reprise.engines.pools.checks import require_mounted, require_shared_workspace
from reprise.engines.pools.existing import ExistingPool
from reprise.engines.pools.jobs_api import JobsApi
from reprise.engines.pools.kuberay.pool import KubeRayPool
from reprise.engines.pools.launch import JobVariables
from reprise.engines.pools.leftovers import release_pools
from reprise.engines.pools.local import LocalPool
from reprise.engines.pools.remote import Logger
from reprise.tasks.base.context import Context
from reprise.tasks.base.log import log_warning
from reprise.tasks.base.stage import Stage


# JOINED: The pool stage's examination of the leased devices, before any job uses them.
def examine_pool(stage: "Pool") -> None:
    """Raises EngineError if a check fails."""
    run, recipe = stage.context.run.id, stage.recipe
    live = stage.api.live_jobs()  # of a flow that crashed
    if any(not job_id.startswith(f"{run}-doctor-") for job_id in live):
        stage.log_info("not examined again, since a job of this run still holds the devices")
        return
    stage.api.end(live)

    attempt = Attempt.numbered(stage.logs, Attempt.count(stage.logs) + 1)
    job = doctor_job(recipe, stage.devices, model_on_disk(recipe.model.path), attempt)
    job.workspace = stage.context.workspace.root
    report = examine(job, attempt, stage.api, f"{run}-doctor-{secrets.token_hex(4)}", stage.submit)

    stage.tracked.log_file(attempt.folder / REPORT)
    speeds = {f"bandwidth/{name.replace('(', '').rstrip(')')}": speed for name, speed in report.bandwidth.items()}
    stage.tracked.log_metrics(speeds)
    for finding in report.findings("warning"):
        log_warning(stage.name, finding)
    if failures := report.findings("failed"):
        raise EngineError("\n  ".join(["The pool failed its examination:", *failures]), attempt.folder / REPORT)
    nodes = len({device.node for device in report.devices})
    speed = f", all-reduce at {report.bandwidth['all-reduce']} GB/s" if report.bandwidth else ""
    stage.log_info(f"no check failed on {len(report.devices)} device(s) of {nodes} node(s){speed}")


# JOINED: The pool stage: a lease on a Ray cluster, taken by the first stage that must run.
class Pool(Stage[Cluster]):
    name = "pool"
    output_type = Cluster
    reusable = False
    follows = ("image",)
    api: JobsApi

    def __init__(self, context: Context, environment: Environment) -> None:
        super().__init__(context)
        self.environment = environment
        self._demand = Demand.of(self.recipe)
        self.devices = self._demand.devices
        self._logger = Logger(self.log_info, partial(log_warning, self.name))
        self._lease = ExitStack()
        self._taken = False

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """A later stage can take it again."""
        self._lease.close()
        if self._taken:
            self._taken = False
            self.log_info("released")

    def take(self) -> None:
        if not self._taken:
            self.run()
            self._taken = True

    def submit(self, job_id: str, module: str, attempt: Attempt) -> None:
        """Runs `python -m MODULE ATTEMPT_FOLDER LEASE` with the run's code. The id must be new to the cluster."""
        attempt.folder.mkdir(parents=True, exist_ok=True)
        arguments = ["-m", module, str(attempt.folder), str(self._ray.lease.path)]
        self._ray.submit(job_id, arguments, self.context.code, attempt.log)

    def reads(self) -> dict[str, Any]:
        pool = self.recipe.pool
        return {
            "kind": pool.kind,
            "accelerator": pool.accelerator,
            "devices": self.devices,
            "nodes": pool.nodes,
            "image": self.environment.digest,
        }

    def require_ready(self) -> None:
        pool, workspace = self.recipe.pool, self.context.workspace.root
        require_shared_workspace(pool, workspace)
        if pool.kind == "kuberay":
            require_mounted(pool.kubernetes, workspace, locate_model(self.recipe.model.path, config_only=True))

    def produce(self) -> Cluster:
        self._lease.close()  # of an earlier try
        # A retry can have changed the kind, and a job of the crashed flow's would write to the same run.
        release_pools(self.context.run.cluster_folder, self._logger.log_warning, but=self.recipe.pool.kind)
        self.api = self._lease.enter_context(self._ray.running())
        examine_pool(self)
        return Cluster(address=self.api.address, devices=self.devices)

    @cached_property
    def _ray(self) -> RayPool:
        run, pool, python = self.context.run, self.recipe.pool, self.environment.python
        if pool.kind == "existing":
            return ExistingPool(run, python, self._logger)
        if pool.kind == "kuberay":
            return KubeRayPool(run, self.context.workspace.root, self.environment, self._logger)
        accelerator, variables = self._demand.accelerator, JobVariables.of(pool)
        return LocalPool(run.cluster_folder, python, accelerator, self.devices, pool.nodes, pool.device_type, variables)
