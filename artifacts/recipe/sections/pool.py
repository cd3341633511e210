"""The recipe's `pool` section."""

import json
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import yaml
from pydantic import AfterValidator, Field, field_validator

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.base import Count, Section
from reprise.artifacts.redaction import hide_values, is_secret, without_credentials

_LABEL_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_TAKEN_LABELS = ("app.kubernetes.io/managed-by", "ray.io/cluster", "ray.io/node-type")
_DNS_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"


def _like(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
            raise ValueError(f"{text!r} is not {wanted}")
        return text

    return AfterValidator(check)


def _mountable(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not path.startswith("/") or len(parts) < 2 or ".." in parts:
        raise ValueError(f"{path!r} is not an absolute path such as /shared/models")
    return str(PurePosixPath(path))


_Name = Annotated[str, _like(_DNS_NAME, "a Kubernetes name, which has small letters, digits, `-` and `.`")]
_Key = Annotated[str, _like(f"({_DNS_NAME}/)?{_LABEL_VALUE}", "a Kubernetes key, such as example.com/name")]
_Label = Annotated[str, _like(_LABEL_VALUE, "a label's value, which has up to 63 letters, digits, `-`, `_` and `.`")]
_Variable = Annotated[str, _like(r"[A-Za-z_]\w*", "a variable's name, which has letters, digits and `_`")]
_WorkersFile = Annotated[str, _like(r"~?/[^\0]+", "a path that starts with / or ~/")]
_Owner = Annotated[str, _like(r"\d{1,9}:\d{1,9}", "UID:GID, such as 1000:1000")]
_MountPath = Annotated[str, AfterValidator(_mountable)]


class Mount(Section):
    """Shared storage that is mounted in every pod."""

    path: _MountPath
    """The absolute path at which every pod, and the machine that runs the flow, sees this storage."""
    claim: _Name | None = None
    """The name of its PersistentVolumeClaim, which must be `ReadWriteMany`. Null mounts the same path from each
    host."""
    read_only: bool = False
    """Mounts the storage read-only."""


class Kubernetes(Section):
    """The RayCluster that a `kuberay` pool creates for a run."""

    kubeconfig: _WorkersFile | None = None
    """The path of the kubeconfig on the machine that runs the flow. Null tries `KUBECONFIG`, then `~/.kube/config`,
    then the pod's service account."""
    context: str | None = None
    """The kubeconfig context to use. Null means the current one."""
    namespace: _Name | None = None
    """The namespace of the RayCluster. Null means that of the context."""
    service_type: Literal["ClusterIP", "NodePort"] = "ClusterIP"
    """The type of the Ray head's service. Use `NodePort` if the flow runs outside the pods' network."""
    mounts: tuple[Mount, ...] = ()
    """Shared storage for the workspace, models and data. A workspace that is in none of these is mounted from each
    host."""
    device_resource: dict[str, _Key] = Field(default={})
    """For each accelerator, the resource name under which your device plugin offers its devices, as in
    `{npu: huawei.com/ascend-1980}`. Without an entry, the vendor's usual name is used."""
    driver_mounts: dict[str, tuple[_MountPath, ...]] = Field(default={})
    """For each accelerator, the host paths of its driver to mount in the pods. An entry replaces the usual paths."""
    more_resources: dict[_Key, Count] = Field(default={})
    """Extra resources that each worker pod requests, such as RDMA adapters, by name and count."""
    node_selector: dict[_Key, _Label] = Field(default={})
    """Labels that a Kubernetes node must have to run the pods."""
    tolerations: tuple[_Key, ...] = ()
    """The keys of the taints that the pods tolerate."""
    labels: dict[_Key, _Label] = Field(default={})
    """Labels of the RayCluster and its pods. `kueue.x-k8s.io/queue-name` or `volcano.sh/queue-name` names a queue."""
    annotations: dict[_Key, str] = Field(default={})
    """Annotations of the RayCluster and its pods."""
    service_account: _Name | None = None
    """The service account of the pods. Its token is not mounted, since jobs do not call Kubernetes."""
    scheduler_name: _Name | None = None
    """The scheduler of the pods, such as `volcano`. Null means Kubernetes' own."""
    priority_class: _Name | None = None
    """The PriorityClass of the pods, by which Kueue and Volcano also order their queues."""
    runtime_class: _Name | None = None
    """The RuntimeClass of the pods, such as `nvidia`."""
    host_network: bool = False
    """Runs the pods on their hosts' network."""
    pull_secrets: tuple[_Name, ...] = ()
    """The names of image pull Secrets, which hold the registry's credentials."""
    variables_from: tuple[_Name, ...] = ()
    """The names of Secrets whose keys become environment variables of the jobs. Their values are hidden in logs."""
    user: _Owner | None = None
    """The `UID:GID` that the pods run as. Null means the image's user."""
    head_cores: Count = 4
    """CPU cores requested for the head pod, which runs the training loop and checks the export."""
    head_memory_gib: Count = 32
    """Memory requested for the head pod, in GiB."""
    worker_cores: Count = 8
    """CPU cores requested for each worker pod, which also runs the rewards, episodes and agents of its replicas."""
    worker_memory_gib: Count = 64
    """Memory requested for each worker pod, in GiB."""
    limits: bool = False
    """Also sets the requested cores and memory as limits, which a resource quota may demand."""
    shared_memory_gib: Count = 200
    """The size limit of `/dev/shm` in each pod, in GiB."""
    grace_seconds: Count = 600
    """After a crash, the RayCluster is deleted this many seconds after both the flow and its last job have ended."""
    patch: str | None = None
    """A JSON Patch (RFC 6902) for the RayCluster, applied last. Write it in YAML, as a block of text after `patch: |`,
    so that its values keep their types."""

    @property
    def patch_operations(self) -> list[Any]:
        return yaml.safe_load(self.patch or "") or []

    @field_validator("labels")
    @classmethod
    def _are_not_taken(cls, labels: dict[str, str]) -> dict[str, str]:
        for key in labels:
            if key.startswith("reprise/") or key in _TAKEN_LABELS:
                raise ValueError(f"Reprise or KubeRay sets the label {key}. Remove it")
        return labels

    @field_validator("patch", mode="before")
    @classmethod
    def _lists_operations(cls, text: Any) -> Any:
        try:
            operations = yaml.safe_load(text) if isinstance(text, str) else None
            json.dumps(operations)  # YAML has dates, and JSON has not
        except (yaml.YAMLError, TypeError, ValueError):
            operations = None
        if text and not (isinstance(operations, list) and all(isinstance(each, dict) for each in operations)):
            raise ValueError("write `patch: |`, and under it a list such as - {op: add, path: /spec/..., value: ...}")
        return text


class Pool(Section):
    """The Ray cluster and the devices that a run uses."""

    kind: Literal["local", "existing", "kuberay"] = "local"
    """Where the Ray cluster comes from. `local` starts one on this machine, `existing` uses the one at `pool.address`,
    and `kuberay` creates one on Kubernetes for the run."""
    accelerator: str = "cpu"
    """The type of device: `cpu`, `cuda`, `npu`, or one that a plugin adds."""
    device: str | None = None
    """The device model, such as `a100-80g`, which decides the image and the memory plan. Null means the accelerator's
    default model."""
    memory_gib: float | None = Field(default=None, gt=0, le=1e6)
    """The memory of each device in GiB, or of each host on `cpu`, against which the memory plan is checked. Null means
    that of `pool.device`."""
    memory_check: Literal["refuse", "warn", "skip"] = "refuse"
    """What happens before training if the memory plan is above 115% of a device's memory: the run is refused, or gets a
    warning. `skip` makes no plan."""
    device_type: _Label | None = None
    """Uses only nodes whose Ray label `ray.io/accelerator-type` has this value. Null uses any node."""
    network_interface: str | None = None
    """The network interface that collectives (NCCL, HCCL, gloo) use between nodes, such as `ib0`. Null leaves the
    choice to them."""
    environment: dict[_Variable, str] = Field(default={})
    """Environment variables for every process of a job. Secrets are refused here, because recipes are stored."""
    nodes: Count = 1
    """The number of Ray nodes that the devices are divided evenly among."""
    spare_devices: int = Field(default=0, ge=0)
    """Extra devices to reserve for the generator replicas that `reprise scale` adds."""
    price: float | None = Field(default=None, ge=0, le=1e9)
    """What one device costs for an hour, in any currency. With it, a run reports its cost."""
    fixed_cores: bool = False
    """On `cpu`, keeps each role to its own share of the cores. Otherwise the trainer and the generators borrow each
    other's idle cores."""
    timeout_seconds: Count = 1800
    """The longest that any single wait may take, in seconds: for a start, a step, a batch of rollouts or a save. The
    stage then fails."""
    address: str | None = None
    """The address of Ray's Jobs API, as `http://HEAD:8265`. An `existing` pool needs it."""
    token_file: _WorkersFile | None = None
    """For an `existing` pool, the file that holds Ray's authentication token. Null reads `RAY_AUTH_TOKEN`, or else the
    file in `RAY_AUTH_TOKEN_PATH`."""
    kubernetes: Kubernetes = Kubernetes()

    @property
    def is_local(self) -> bool:
        """Whether its devices and its engine environment are on this machine."""
        return self.kind == "local"

    def require_no_secrets(self) -> None:
        """Checks a recipe that a user gives. It is no validator, because a stored one must open whatever it holds."""
        for name, value in self.environment.items():
            if is_secret(name, value) or without_credentials(value) != value:
                raise InputError(
                    f"`pool.environment`: {name} looks like a secret, and recipes are stored. Set it where Ray starts: "
                    "in your shell, on the nodes of an existing cluster, or through `pool.kubernetes.variables_from`. "
                    f"In a retry, add pool.environment.{name}=null."
                )

    @field_validator("environment")
    @classmethod
    def _can_be_set(cls, variables: dict[str, str]) -> dict[str, str]:
        for name, value in variables.items():
            if "\0" in value:
                raise ValueError(f"{name} has a null character, which no variable can hold")
        hide_values(value for name, value in variables.items() if is_secret(name, value))
        return variables

    @field_validator("address")
    @classmethod
    def _is_the_jobs_api(cls, address: str | None) -> str | None:
        if address is None:
            return None
        if re.search(r"[@?#]", address):
            raise ValueError("it has credentials or a query, which would be stored. Use `pool.token_file`")
        try:
            url = urlsplit(address)
            is_usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_usable = False
        if not is_usable or re.search(r"[\s\0]", address):
            raise ValueError(f"{address!r} is not the address of Ray's Jobs API, such as http://head:8265")
        return address.rstrip("/")
