"""The pool stage: takes a Ray cluster when the first job needs one, and runs the doctor's checks on its devices."""

import secrets
from contextlib import ExitStack
from functools import cached_property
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
from reprise.tasks.base.stage import Stage


class Pool(Stage[Cluster]):
    name = "pool"
    output_type = Cluster
    reusable = False
    api: JobsApi

    @classmethod
    def run_in(cls, context: Context) -> None:
        """Takes no device yet. A stage that has a job to run calls `take`, so a run that is all reused needs none."""
        context.shared.pool = cls(context, context.result("image", Environment).output)

    def __init__(self, context: Context, environment: Environment) -> None:
        super().__init__(context)
        self.environment = environment
        self._demand = Demand.of(self.recipe)
        self.devices = self._demand.devices
        self._logger = Logger(self.log_info, self.log_warning)
        self._lease = ExitStack()
        self._taken = False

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
        release_pools(self.context.run.cluster_folder, self.log_warning, but=self.recipe.pool.kind)
        self.api = self._lease.enter_context(self._ray.running())
        self._check_devices()
        return Cluster(address=self.api.address, devices=self.devices)

    def _check_devices(self) -> None:
        """Raises EngineError if a check fails."""
        run, recipe = self.context.run.id, self.recipe
        live = self.api.live_jobs()  # of a flow that crashed
        if any(not job_id.startswith(f"{run}-doctor-") for job_id in live):
            self.log_info("the devices are not checked again, since a job of this run is still using them")
            return
        self.api.end(live)

        attempt = Attempt.numbered(self.logs, Attempt.count(self.logs) + 1)
        job = doctor_job(recipe, self.devices, model_on_disk(recipe.model.path), attempt)
        job.workspace = self.context.workspace.root
        report = examine(job, attempt, self.api, f"{run}-doctor-{secrets.token_hex(4)}", self.submit)

        self.tracked.log_file(attempt.folder / REPORT)
        speeds = {f"bandwidth/{name.replace('(', '').rstrip(')')}": speed for name, speed in report.bandwidth.items()}
        self.tracked.log_metrics(speeds)
        for finding in report.findings("warning"):
            self.log_warning(finding)
        if failures := report.findings("failed"):
            raise EngineError("\n  ".join(["The pool failed its examination:", *failures]), attempt.folder / REPORT)
        nodes = len({device.node for device in report.devices})
        speed = f", all-reduce at {report.bandwidth['all-reduce']} GB/s" if report.bandwidth else ""
        self.log_info(f"checks passed on {len(report.devices)} device(s) of {nodes} node(s){speed}")

    @cached_property
    def _ray(self) -> RayPool:
        run, pool, python = self.context.run, self.recipe.pool, self.environment.python
        if pool.kind == "existing":
            return ExistingPool(run, python, self._logger)
        if pool.kind == "kuberay":
            return KubeRayPool(run, self.context.workspace.root, self.environment, self._logger)
        accelerator, variables = self._demand.accelerator, JobVariables.of(pool)
        return LocalPool(run.cluster_folder, python, accelerator, self.devices, pool.nodes, pool.device_type, variables)
