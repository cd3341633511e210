"""The recipe's `pool` section."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.section import Count, Section
from reprise.artifacts.redaction import hide_values, is_secret, without_credentials

_LABEL_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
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
    path: _MountPath = Field(description="Where the worker and every pod see this storage.")
    claim: _Name | None = Field(
        default=None, description="Its PersistentVolumeClaim. Without one, it is that path of each host."
    )
    read_only: bool = Field(default=False, description="Pods cannot write to it.")


class Kubernetes(Section):
    kubeconfig: _WorkersFile | None = Field(
        default=None, description="The default is KUBECONFIG, then ~/.kube/config, then the worker's service account."
    )
    context: str | None = Field(default=None, description="Of the kubeconfig. The default is its current one.")
    namespace: _Name | None = Field(default=None, description="The default is the context's.")
    service_type: Literal["ClusterIP", "NodePort"] = Field(
        default="ClusterIP", description="`NodePort` lets a worker outside the pods' network reach Ray."
    )
    mounts: tuple[Mount, ...] = Field(
        default=(), description="Shared storage. A workspace in none of these is mounted from each host."
    )
    device_resource: dict[str, _Key] = Field(
        default={}, description="By accelerator, the name under which the site's device plug-in offers devices."
    )
    driver_mounts: dict[str, tuple[_MountPath, ...]] = Field(
        default={}, description="By accelerator, the paths of the host's driver, in place of the usual ones."
    )
    more_resources: dict[_Key, Count] = Field(default={}, description="For each worker pod, such as RDMA adapters.")
    node_selector: dict[_Key, _Label] = Field(default={}, description="Labels that the pods' hosts must have.")
    tolerations: tuple[_Key, ...] = Field(default=(), description="The keys of taints that the pods tolerate.")
    host_network: bool = Field(default=False, description="The pods use their hosts' network interfaces.")
    pull_secrets: tuple[_Name, ...] = Field(default=(), description="Secrets with the registry's credentials.")
    variables_from: tuple[_Name, ...] = Field(
        default=(), description="Secrets whose keys become the jobs' variables. All their values are hidden."
    )
    user: _Owner | None = Field(default=None, description="UID:GID that the pods run as. The default is the image's.")
    head_cores: Count = Field(default=4, description="Requested for the head pod, which grades and checks the export.")
    head_memory_gib: Count = Field(default=32, description="Requested for the head pod.")
    worker_cores: Count = Field(default=8, description="Requested for each worker pod.")
    worker_memory_gib: Count = Field(default=64, description="Requested for each worker pod.")
    limits: bool = Field(default=False, description="Makes those requests limits too, as a quota may demand.")
    shared_memory_gib: Count = Field(default=200, description="The most that /dev/shm of a pod may hold.")
    grace_seconds: Count = Field(default=600, description="How long a pool outlives a crashed flow and its last job.")


class Pool(Section):
    kind: Literal["local", "existing", "kuberay"] = Field(default="local", description="Where Ray comes from.")
    accelerator: str = Field(default="cpu", description="The type of device.")
    device: str | None = Field(
        default=None, description="Its model, which picks the image. The default is the accelerator's."
    )
    memory_gib: float | None = Field(
        default=None,
        gt=0,
        le=1e6,
        description="Of each device, or on `cpu` of each host, for the plan. The default is that of `pool.device`.",
    )
    memory_check: Literal["refuse", "warn", "skip"] = Field(
        default="refuse",
        description="What the check stage does when the plan is far above that memory. `skip` makes no plan.",
    )
    device_type: _Label | None = Field(
        default=None, description="Uses only nodes whose Ray label `ray.io/accelerator-type` has this value."
    )
    network_interface: str | None = Field(default=None, description="The interface that collectives use between nodes.")
    environment: dict[_Variable, str] = Field(
        default={}, description="Variables for every process of a job. No secrets: recipes are stored."
    )
    nodes: Count = Field(default=1, description="Ray nodes that the devices are divided among.")
    spare_devices: int = Field(default=0, ge=0, description="More devices, for replicas that `reprise scale` adds.")
    fixed_cores: bool = Field(
        default=False, description="On `cpu`, keeps each device to its share of the cores even while others wait."
    )
    timeout_seconds: Count = Field(
        default=1800, description="The longest that any one wait may take: a start, a step, a batch, a save."
    )
    address: str | None = Field(default=None, description="For `existing`: Ray's Jobs API, as http://HEAD:8265.")
    token_file: _WorkersFile | None = Field(
        default=None, description="For `existing`: holds Ray's token. The default is the variable RAY_AUTH_TOKEN."
    )
    kubernetes: Kubernetes = Kubernetes()

    def require_no_secrets(self) -> None:
        """For a recipe that a user gives. A stored one must open, whatever it holds."""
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
