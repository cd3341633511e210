"""What the stages may ask of a pool, whatever its kind, and the devices that a run needs of it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.devices import DEVICE_TYPE_LABEL
from reprise.engines.pools.jobs_api import JobsApi, Node
from reprise.engines.pools.launch import JobVariables, runtime_env, shell_line
from reprise.engines.pools.placement import Devices
from reprise.engines.system.leases import Lease


# JOINED: The devices that a run needs: how a node declares its share of them, and whether a cluster has them.
@dataclass(frozen=True)
class Demand:
    accelerator: Accelerator
    per_node: int
    nodes: int
    device_type: str | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> "Demand":
        """One pool serves all phases."""
        pool, per_node = recipe.pool, max(Devices.of(each).per_node for each in recipe.each_phase().values())
        return cls(find_accelerator(pool.accelerator), per_node, pool.nodes, pool.device_type)

    @property
    def devices(self) -> int:
        return self.per_node * self.nodes

    @property
    def node_labels(self) -> dict[str, str]:
        return {DEVICE_TYPE_LABEL: self.device_type} if self.device_type else {}

    def start_options(self, devices: int) -> dict[str, str]:
        """For `ray start` on a node with that many. Left to itself, Ray can miscount them."""
        # A count of TPUs keeps Ray from asking Google's metadata service for one.
        resources = {"CPU": devices, "GPU": 0, "TPU": 0, self.accelerator.ray_resource: devices}
        counts = {"num-cpus": str(resources.pop("CPU")), "num-gpus": str(resources.pop("GPU"))}
        return {**counts, "resources": json.dumps(resources)}

    def shortage(self, nodes: Sequence[Node]) -> str | None:
        """What these nodes lack. One with twice the devices stands for two."""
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


# JOINED: What the stages may ask of a pool, whatever its kind.
def pool_lease(folder: Path) -> Lease:
    """Held by the flow and by each job."""
    return Lease(folder / "lease")


class RayPool(ABC):
    _api: JobsApi

    def __init__(self, folder: Path, python: Path, devices: int, variables: JobVariables) -> None:
        """The folder holds the lease, and the record by which a later process finds what this one has taken."""
        self.lease = pool_lease(folder)
        self.python = python
        self.devices = devices
        self._folder = folder
        self._variables = variables

    @abstractmethod
    def running(self) -> AbstractContextManager[JobsApi]:
        """Takes the pool, or takes it over from a flow that crashed. Releases it however the block ends."""

    def submit(self, job_id: str, arguments: Sequence[str], code: Path, log: Path) -> None:
        """Runs the environment's Python as a job, with `code` on its path."""
        python = self._job_python()
        environment = runtime_env(python, self._job_code(code), self._variables)
        self._api.submit(job_id, shell_line([python, *arguments], log), environment)

    def _job_python(self) -> str:
        return str(self.python)

    def _job_code(self, code: Path) -> Path:
        return code
