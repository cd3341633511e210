"""The pool stage: takes a Ray cluster when the first job needs one, and runs the doctor's checks on its devices."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, TypeVar

from reprise.artifacts.errors import EngineError, TransientError
from reprise.artifacts.formats.doctor import REPORT
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.outputs import Cluster, Environment
from reprise.engines.doctor.client import doctor_job, model_on_disk, run_doctor
from reprise.engines.pools.backends import POOLS, open_pool, release_pools, require_reachable
from reprise.engines.pools.base import DeviceRequest, Logger, RayPool
from reprise.engines.pools.jobs_api import JobsApi
from reprise.tasks.base.context import Context
from reprise.tasks.base.prefect_ui import log_warning
from reprise.tasks.base.stage import Stage

T = TypeVar("T")


class Pool(Stage[Cluster]):
    name = "pool"
    output_type = Cluster
    reusable = False
    api: JobsApi

    @classmethod
    def check_early(cls, context: Context) -> None:
        """Before an image is built for hours. A run that has had its pool may not need one again."""
        recipe = context.run.recipe
        if (
            POOLS[recipe.pool.kind].is_managed
            and not (context.run.folder / cls.name).exists()
            and not context.shared.pool
        ):
            try:
                POOLS[recipe.pool.kind].require_access(recipe, context.workspace.root)
            except TransientError as error:
                log_warning(cls.name, f"the right to create the pool is not checked yet. {error}")

    @classmethod
    def run_in(cls, context: Context) -> None:
        """Takes no device yet. A stage that has a job to run calls `take`, so a run that is all reused needs none."""
        context.shared.pool = context.shared.pool or cls(context, context.result("image", Environment).output)

    def __init__(self, context: Context, environment: Environment) -> None:
        super().__init__(context)
        self.environment = environment
        self.devices = DeviceRequest.of(self.recipe).devices
        self._lease = ExitStack()
        self._taken = False
        self._preemptions = 0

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

    def preemption(self) -> str | None:
        return self._ray.preemption()

    def despite_preemption(self, work: Callable[[], T]) -> T:
        """Calls `work` again, once the pool is back, whenever it fails after nodes were taken away."""
        while True:
            try:
                return work()
            except EngineError as error:
                if not (reason := self.preemption()):
                    raise
                self._preemptions += 1
                if self._preemptions > (most := self.recipe.recovery.preemptions):
                    problem = f"The pool was preempted more than {most} time(s) (`recovery.preemptions`). {reason}"
                    raise EngineError(problem, error.log) from None
            self.log_warning(f"preempted. {reason} The run goes on from its newest checkpoint once the pool is back")
            self.api = self._ray.refill()

    def submit(self, job_id: str, module: str, attempt: Attempt) -> None:
        """Runs `python -m MODULE ATTEMPT_FOLDER LEASE` with the run's code. The id must be new to the cluster."""
        self._ray.submit_attempt(self.context.code, job_id, module, attempt)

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
        require_reachable(self.recipe, self.context.workspace.root)
        for kind in POOLS.values():  # else a second job would write to the same files
            kind.require_within_reach(self.context.run.cluster_folder)

    def produce(self) -> Cluster:
        self._lease.close()  # of an earlier try
        # A retry can have changed the kind, and a job of the crashed flow's would write to the same run.
        release_pools(self.context.run.cluster_folder, self.log_warning, but=self.recipe.pool.kind)
        self.api = self._lease.enter_context(self._ray.running())
        self.despite_preemption(self._check_devices)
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
        job = doctor_job(recipe, self.devices, model_on_disk(recipe.model.path), attempt, self.context.workspace.root)
        report = run_doctor(job, attempt, self.api, f"{run}-doctor-{secrets.token_hex(4)}", self.submit)

        self.tracked.log_file(attempt.folder / REPORT)
        speeds = {f"bandwidth/{name.replace('(', '').rstrip(')')}": speed for name, speed in report.bandwidth.items()}
        self.tracked.log_metrics(speeds)
        for finding in report.findings("warning"):
            self.log_warning(finding)
        if failures := report.findings("failed"):
            raise EngineError("\n  ".join(["The pool failed its health checks:", *failures]), attempt.folder / REPORT)
        nodes = len({device.node for device in report.devices})
        speed = f", all-reduce at {report.bandwidth['all-reduce']} GB/s" if report.bandwidth else ""
        self.log_info(f"checks passed on {len(report.devices)} device(s) of {nodes} node(s){speed}")

    @cached_property
    def _ray(self) -> RayPool:
        logger = Logger(self.log_info, self.log_warning)
        return open_pool(self.context.run, self.context.workspace.root, self.environment, logger)
