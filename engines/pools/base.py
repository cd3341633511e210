"""The interface that every kind of pool implements. A pool is the Ray cluster on which a run's jobs run."""

# ruff: noqa: B027 (an empty method is an optional hook)

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.store.runs import Run
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.devices import DEVICE_TYPE_LABEL
from reprise.engines.pools.jobs_api import JobsApi, Node
from reprise.engines.pools.launch import JobVariables, runtime_env, shell_line
from reprise.engines.pools.placement import Devices
from reprise.engines.system.leases import Lease

BUILD_KEYS = ("packages", "patches", "indexes", "mirrors")
"""The keys of `image` that every build uses, of a virtual environment or of a container image."""
RAY_VARIABLES = {
    # With statistics off, Ray still sends one report that says so.
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DEDUP_LOGS": "0",
    # By default, trainers and generators would give way to every other process on their node.
    "RAY_worker_niceness": "0",
}
"""The environment variables of every Ray node that Reprise starts."""


class Logger(NamedTuple):
    log_info: Callable[[str], None]
    log_warning: Callable[[str], None]


@dataclass
class PoolGc:
    """One garbage collection of a workspace's pools: what it covers, and what it has removed or kept."""

    workspace: Path
    runs: list[Run]
    is_dry: bool
    problems: list[str]
    freed_bytes: int = 0
    removed: list[dict[str, str]] = field(default_factory=list)
    kept: list[dict[str, str]] = field(default_factory=list)


class RayPool(ABC):
    """A kind of pool. Its class methods are about the kind, and an instance is one run's pool."""

    kind: ClassVar[str]
    """Its name in `pool.kind`."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `pool` that only this kind reads."""
    is_managed: ClassVar[bool] = True
    """Whether Reprise creates the cluster for a run, and removes it afterwards."""
    _api: JobsApi

    def __init__(self, folder: Path, python: Path, devices: int, variables: JobVariables) -> None:
        """The folder holds the lease, and the record by which a later process finds this cluster."""
        self.lease = pool_lease(folder)
        self.python = python
        self.devices = devices
        self._folder = folder
        self._variables = variables

    @classmethod
    def require_settings(cls, pool: Pool, accelerator: Accelerator) -> None:
        """Raises InputError for values of `own_keys` that cannot work."""

    @classmethod
    def require_credentials(cls, pool: Pool) -> None:
        """Raises InputError if this machine lacks the credentials for the cluster. It asks no server."""

    @classmethod
    def require_access(cls, recipe: Recipe, workspace: Path) -> None:
        """Asks the cluster whether it would take this run, and changes nothing there. Raises if it would not."""

    @classmethod
    def require_storage(cls, pool: Pool, workspace: Path, model: str | None) -> None:
        """Raises InputError if the nodes could not use the workspace, or would not see this `model.path`."""

    @classmethod
    @abstractmethod
    def require_image(cls, image: Image) -> None:
        """Raises InputError for an `image` section that this kind cannot use."""

    @classmethod
    @abstractmethod
    def environment(cls, recipe: Recipe, images: Path, log: Path, log_info: Callable[[str], None]) -> Environment:
        """The engine environment of the nodes. It is built first if this kind builds one and it is missing."""

    @classmethod
    @abstractmethod
    def for_run(cls, run: Run, workspace: Path, environment: Environment, logger: Logger) -> "RayPool":
        """The run's pool. Nothing starts before `running`."""

    @classmethod
    def require_within_reach(cls, folder: Path) -> None:
        """Raises InputError if the folder records a pool with a live job that this machine can neither see nor stop."""

    @classmethod
    @abstractmethod
    def release(cls, folder: Path) -> bool:
        """Releases the pool that the folder records, if any, and stops its jobs. Returns whether it was live."""

    @classmethod
    def collect_garbage(cls, gc: PoolGc, named: Pool | None) -> None:
        """Removes this kind's expired pools, but none with a live flow or job. `named` is one more place to look."""

    @abstractmethod
    def running(self) -> AbstractContextManager[JobsApi]:
        """Takes the pool, or takes it over from a flow that crashed. Releases it however the block ends."""

    def preemption(self) -> str | None:
        """Says how nodes were taken away since the pool was last full, if they were and are to come back."""
        return None

    def refill(self) -> JobsApi:
        """After a preemption, waits for all nodes again, and ends the jobs that were left."""
        raise NotImplementedError

    def submit(self, job_id: str, arguments: Sequence[str], code: Path, log: Path) -> None:
        """Runs the environment's Python as a Ray job, with `code` on its path. The id must be new to the cluster."""
        python = self._job_python()
        environment = runtime_env(python, self._job_code(code), self._variables)
        self._api.submit(job_id, shell_line([python, *arguments], log), environment)

    def submit_attempt(self, code: Path, job_id: str, module: str, attempt: Attempt) -> None:
        """Runs one of `engines.jobs`, as `python -m MODULE ATTEMPT_FOLDER LEASE`."""
        attempt.folder.mkdir(parents=True, exist_ok=True)
        self.submit(job_id, ["-m", module, str(attempt.folder), str(self.lease.path)], code, attempt.log)

    def _job_python(self) -> str:
        return str(self.python)

    def _job_code(self, code: Path) -> Path:
        return code


@dataclass(frozen=True)
class DeviceRequest:
    """The devices that a run needs: how a node declares its share to Ray, and whether a cluster has enough."""

    accelerator: Accelerator
    per_node: int
    nodes: int
    device_type: str | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> "DeviceRequest":
        """Enough for the largest phase, since one pool serves them all."""
        pool, per_node = recipe.pool, max(Devices.of(each).per_node for each in recipe.each_phase().values())
        return cls(find_accelerator(pool.accelerator), per_node, pool.nodes, pool.device_type)

    @property
    def devices(self) -> int:
        return self.per_node * self.nodes

    @property
    def node_labels(self) -> dict[str, str]:
        return {DEVICE_TYPE_LABEL: self.device_type} if self.device_type else {}

    def start_options(self, devices: int) -> dict[str, str]:
        """The options of `ray start` for a node with this many devices. Ray's own detection can miscount them."""
        # A count of TPUs keeps Ray from asking Google's metadata service for one.
        resources = {"CPU": devices, "GPU": 0, "TPU": 0, self.accelerator.ray_resource: devices}
        counts = {"num-cpus": str(resources.pop("CPU")), "num-gpus": str(resources.pop("GPU"))}
        return {**counts, "resources": json.dumps(resources)}

    def shortage(self, nodes: Sequence[Node]) -> str | None:
        """Says what these nodes lack, or None if they are enough. A node with twice the devices counts as two."""
        resource = self.accelerator.ray_resource
        equipped = [node for node in nodes if node.resources.get(resource, 0) >= 1]
        fitting = [node for node in equipped if self.node_labels.items() <= node.labels.items()]
        counts = sorted((int(node.resources[resource]) for node in fitting), reverse=True)
        if sum(count // self.per_node for count in counts) >= self.nodes:
            return None
        typed = f" of type {self.device_type}" if self.device_type else ""
        found = " + ".join(map(str, counts)) or "none"
        text = f"The run needs {self.nodes} x {self.per_node} {resource}{typed}, and Ray's nodes have {found}."
        if others := {node.labels.get(DEVICE_TYPE_LABEL, "no type") for node in equipped if node not in fitting}:
            text += f" Other nodes have {resource} of: {', '.join(sorted(others))}."
        return text


def pool_lease(folder: Path) -> Lease:
    """The lease that keeps a pool alive. The flow holds it, and so does each job."""
    return Lease(folder / "lease")


def require_only(image: Image, keys: Collection[str], reason: str) -> None:
    """Refuses every key of `image` that is set and is not among `keys`."""
    for key in image.model_dump(exclude_defaults=True):
        if key not in keys:
            is_for_a_build = key not in ("python", "prebuilt")
            advice = ", or give it to `reprise image build` alone" * is_for_a_build
            raise InputError(f"`image.{key}` would have no effect, because {reason}. Remove it{advice}.")
