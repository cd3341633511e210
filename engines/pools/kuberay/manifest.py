"""The Kubernetes manifests of a run: its RayCluster and NetworkPolicy, and the labels of their owner and expiry.

The RayCluster has a head pod without devices, which runs the jobs' drivers, and a worker pod for each of `pool.nodes`.
"""

import math
import shlex
import time
from copy import deepcopy
from pathlib import Path
from typing import Any

import jsonpatch

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.pool import Kubernetes, Mount
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.images.spec import spec_of
from reprise.engines.pools.base import RAY_VARIABLES, DeviceRequest

_MANAGED_BY = {"app.kubernetes.io/managed-by": "reprise"}
_OWNER_LABEL, RUN_LABEL, _EXPIRY_LABEL = "reprise/owner", "reprise/run", "reprise/expires"
CLUSTER_LABEL, NODE_TYPE_LABEL = "ray.io/cluster", "ray.io/node-type"
"""The operator puts these two on its pods."""
KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
DEFAULT_SCHEDULER, VOLCANO = "default-scheduler", "volcano"
_PRIORITY_LABEL = "ray.io/priority-class-name"  # which KubeRay passes on to Volcano's PodGroup
GROUP, VERSION = "ray.io", "v1"
JOBS_PORT_NAME = "dashboard"
_OBJECT_STORE_BYTES = 2 << 30
_HEAD_PORTS = {"gcs-server": 6379, JOBS_PORT_NAME: 8265}
# On the host's network, the head and the worker beside it cannot both have Ray's usual ports.
_HOST_NETWORK_HEAD_PORTS = {
    "dashboard-agent-listen-port": "52366",
    "metrics-export-port": "8081",
    "min-worker-port": "20000",
    "max-worker-port": "20999",
}
# KubeRay runs this before `ray start`. Without the file, Ray asks the metadata services of three clouds where it is.
_HEAD_SETUP = "echo {} > ~/ray_bootstrap_config.yaml"


def ray_cluster(recipe: Recipe, workspace: Path, name: str, image: str, labels: dict[str, str]) -> dict[str, Any]:
    site, pods = recipe.pool.kubernetes, _Pods(recipe, workspace, name, image)
    labels = _non_empty(**{_PRIORITY_LABEL: site.scheduler_name == VOLCANO and site.priority_class}) | labels
    metadata = _non_empty(namespace=site.namespace, annotations=dict(site.annotations))
    cluster = {
        "apiVersion": f"{GROUP}/{VERSION}",
        "kind": "RayCluster",
        "metadata": {"name": name, **metadata, "labels": site.labels | labels},
        "spec": {
            "rayVersion": spec_of(recipe).versions["ray"],
            # The operator makes the token, in a Secret that has the cluster's name and goes with it.
            "authOptions": {"mode": "token"},
            "headGroupSpec": pods.head_group(),
            "workerGroupSpecs": [pods.worker_group()],
        },
    }
    for number, operation in enumerate(site.patch_operations, 1):
        try:
            cluster = jsonpatch.apply_patch(cluster, [operation])
        except (jsonpatch.JsonPatchException, jsonpatch.JsonPointerException, TypeError) as error:
            cause = str(error).partition(" in {")[0]  # it may go on to quote the whole manifest
            raise InputError(
                f"Operation {number} of `pool.kubernetes.patch` cannot be applied at {operation.get('path')}: {cause}. "
                "`reprise pool render` shows the paths."
            ) from None
    return cluster


def network_policy(cluster: dict[str, Any]) -> dict[str, Any]:
    """Closes the pods to outsiders, since collectives accept any peer. The Jobs API stays open: it needs a token."""
    metadata = cluster["metadata"]
    pods = {"matchLabels": {CLUSTER_LABEL: metadata["name"]}}
    # Kubernetes deletes it with its owner. A cluster that has not been created has no id yet.
    owner = {
        "apiVersion": cluster["apiVersion"],
        "kind": cluster["kind"],
        "name": metadata["name"],
        "uid": metadata.get("uid"),
    }
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": _non_empty(
            name=metadata["name"],
            namespace=metadata.get("namespace"),
            labels=dict(_MANAGED_BY),
            ownerReferences=owner["uid"] and [owner],
        ),
        "spec": {
            "podSelector": pods,
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [{"podSelector": deepcopy(pods)}]},
                {"ports": [{"protocol": "TCP", "port": _HEAD_PORTS[JOBS_PORT_NAME]}]},
            ],
        },
    }


def owned_by(workspace: Path) -> dict[str, str]:
    """The labels of this workspace's clusters."""
    return {**_MANAGED_BY, _OWNER_LABEL: Workspace(workspace).id}


def is_queued(site: Kubernetes) -> bool:
    """Whether the pods are admitted together, by Kueue or by a batch scheduler."""
    return KUEUE_LABEL in site.labels or site.scheduler_name not in (None, DEFAULT_SCHEDULER)


def expiring_in(seconds: int) -> dict[str, str]:
    return {_EXPIRY_LABEL: str(math.ceil(time.time() + seconds))}


def has_expired(cluster: dict[str, Any]) -> bool:
    """A cluster whose label was removed, or says `never`, is being kept on purpose and does not expire."""
    expiry = cluster["metadata"].get("labels", {}).get(_EXPIRY_LABEL, "")
    return expiry.isdecimal() and int(expiry) < time.time()


def shared_mounts(site: Kubernetes, workspace: Path) -> list[Mount]:
    """`pool.kubernetes.mounts`, and the workspace from each host if none of them holds it."""
    holds_workspace = any(workspace.is_relative_to(mount.path) for mount in site.mounts)
    return [*site.mounts, *([] if holds_workspace else [Mount.model_construct(path=str(workspace))])]


def _non_empty(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


class _Pods:
    """Builds the head group and the worker group of a RayCluster."""

    def __init__(self, recipe: Recipe, workspace: Path, cluster: str, image: str) -> None:
        self._site = site = recipe.pool.kubernetes
        self._demand = DeviceRequest.of(recipe)
        accelerator = self._demand.accelerator
        self._device_resource = site.device_resource.get(accelerator.name, accelerator.kubernetes_resource)
        usual = accelerator.driver_mounts
        self._driver_mounts = {path: usual.get(path) for path in site.driver_mounts.get(accelerator.name, usual)}
        self._shared_mounts = shared_mounts(site, workspace)
        self._cluster = cluster
        self._image = image

    def head_group(self) -> dict[str, Any]:
        site, options, ports = self._site, self._start_options(0), dict(_HEAD_PORTS)
        if site.host_network:
            options |= _HOST_NETWORK_HEAD_PORTS
            ports["metrics"] = int(options["metrics-export-port"])
        template = self._template("head", site.head_cores, site.head_memory_gib, {})
        template["spec"]["containers"][0] |= {
            "args": [_HEAD_SETUP],
            "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        }
        if self._device_resource:
            # The image may import its vendor's driver, and is built for the processor of those hosts.
            workers = {"matchLabels": {CLUSTER_LABEL: self._cluster, NODE_TYPE_LABEL: "worker"}}
            beside = {"labelSelector": workers, "topologyKey": "kubernetes.io/hostname"}
            # Volcano tries the head first and gives up the gang if that fails, and Kueue's quotas know no affinity.
            weighted = {"weight": 100, "podAffinityTerm": beside}
            preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [weighted]}
            required = {"requiredDuringSchedulingIgnoredDuringExecution": [beside]}
            template["spec"]["affinity"] = {"podAffinity": preferred if is_queued(site) else required}
        return {"serviceType": site.service_type, "rayStartParams": options, "template": template}

    def worker_group(self) -> dict[str, Any]:
        site, demand = self._site, self._demand
        devices = {self._device_resource: demand.per_node} if self._device_resource else {}
        return {
            "groupName": "devices",
            **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), demand.nodes),
            **_non_empty(labels=demand.node_labels),
            "rayStartParams": self._start_options(demand.per_node),
            "template": self._template(
                "worker", site.worker_cores, site.worker_memory_gib, site.more_resources | devices
            ),
        }

    def _start_options(self, devices: int) -> dict[str, str]:
        object_store = min(_OBJECT_STORE_BYTES, (self._site.shared_memory_gib << 30) // 4)
        options = {"object-store-memory": str(object_store), "disable-usage-stats": "true"}
        # KubeRay pastes the values into a shell line.
        return {name: shlex.quote(value) for name, value in self._demand.start_options(devices).items()} | options

    def _template(self, role: str, cores: int, memory_gib: int, counted: dict[str, int]) -> dict[str, Any]:
        site, (volumes, mounts) = self._site, self._storage()
        devices = {name: str(count) for name, count in counted.items()}
        requests = {"cpu": str(cores), "memory": f"{memory_gib}Gi", **devices}
        variables = dict(RAY_VARIABLES)
        user = {}
        if site.user:
            user = dict(zip(("runAsUser", "runAsGroup"), map(int, site.user.split(":")), strict=True))
            variables |= {"HOME": "/tmp", "USER": "reprise"}  # the image has no such account, and torch asks for both
        container = _non_empty(
            name=f"ray-{role}",
            image=self._image,
            env=[{"name": name, "value": value} for name, value in variables.items()],
            envFrom=[{"secretRef": {"name": name}} for name in site.variables_from],
            resources=_non_empty(requests=requests, limits=dict(requests) if site.limits else devices),
            volumeMounts=mounts,
        )
        spec = _non_empty(
            containers=[container],
            volumes=volumes,
            securityContext=user,
            nodeSelector=dict(site.node_selector),
            tolerations=[{"key": key, "operator": "Exists"} for key in self._tolerated()],
            imagePullSecrets=[{"name": name} for name in site.pull_secrets],
            serviceAccountName=site.service_account,
            schedulerName=site.scheduler_name,
            priorityClassName=site.priority_class,
            runtimeClassName=site.runtime_class,
            hostNetwork=site.host_network,
            dnsPolicy=site.host_network and "ClusterFirstWithHostNet",
        )
        # With Kueue's labels, a pod would ask to be admitted on its own.
        labels = {key: value for key, value in site.labels.items() if not key.startswith("kueue.x-k8s.io/")}
        metadata = _non_empty(labels=labels | _MANAGED_BY, annotations=dict(site.annotations))
        return {"metadata": metadata, "spec": spec | {"automountServiceAccountToken": False}}

    def _tolerated(self) -> list[str]:
        """Hosts with devices are often tainted with the resource's name."""
        return list(dict.fromkeys(filter(None, [self._device_resource, *self._site.tolerations])))

    def _storage(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        memory = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{self._site.shared_memory_gib}Gi"}}
        places: list[tuple[str, str, dict[str, Any], bool]] = [("shared-memory", "/dev/shm", memory, False)]
        for number, mount in enumerate(self._shared_mounts):
            # With the type, a host that lacks the folder says so. It would otherwise make an empty one.
            host = {"hostPath": {"path": mount.path, "type": "Directory"}}
            source = {"persistentVolumeClaim": {"claimName": mount.claim}} if mount.claim else host
            places.append((f"storage-{number}", mount.path, source, mount.read_only))
        for number, (path, kind) in enumerate(self._driver_mounts.items()):
            places.append((f"driver-{number}", path, {"hostPath": _non_empty(path=path, type=kind)}, True))
        volumes = [{"name": name, **source} for name, _, source, _ in places]
        return volumes, [
            _non_empty(name=name, mountPath=path, readOnly=read_only) for name, path, _, read_only in places
        ]
