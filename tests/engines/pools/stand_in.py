"""Stands in for the KubeRay operator and the kubelets of one namespace.

It makes the Secret and the pods of each RayCluster that is not suspended. For a pod that the scheduler has placed, it
runs the shell line that KubeRay would, here and on loopback, so jobs meet a real Ray that the manifest has configured.
"""

import base64
import os
import secrets
import shlex
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from reprise.engines.pools import local
from reprise.engines.system.leases import Lease, end_supervisors
from tests.engine_pytest import engine_python
from tests.engines.pools.control_plane import clusters_of
from tests.watching import free_ports

UNKNOWN_IMAGE = "registry.invalid/unknown@sha256:" + "0" * 64
NODES_PYTHON_PATH = "/opt/toolkit/python"


@contextmanager
def operating(plane, namespace, folder):
    operator, stop = _Operator(plane, namespace, folder), threading.Event()

    def work():
        while not stop.wait(0.3):
            operator.reconcile()

    with operator.lease.held(), ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        try:
            yield
        finally:
            stop.set()
            working.exception()
            for name in list(operator.made):
                operator.remove(name)
            working.result()


def pods_of(cluster):
    """Each with the options of its `ray start`."""
    name, spec, pods = cluster["metadata"]["name"], cluster["spec"], []
    for role, group in [("head", spec["headGroupSpec"]), *(("worker", each) for each in spec["workerGroupSpecs"])]:
        labels = {**group["template"]["metadata"]["labels"], "ray.io/cluster": name, "ray.io/node-type": role}
        options = [
            f"--{key}" if value == "true" else f"--{key}={value}" for key, value in group["rayStartParams"].items()
        ]
        options += [f"--labels={key}={value}" for key, value in group.get("labels", {}).items()]
        for number in range(group.get("replicas", 1)):
            metadata = group["template"]["metadata"] | {"name": f"{name}-{role}-{number}", "labels": labels}
            pods.append(({"metadata": metadata, "spec": group["template"]["spec"]}, options))
    return pods


class _Made:
    def __init__(self):
        self.token, self.options, self.supervisors, self.scratch = secrets.token_urlsafe(32), {}, [], None
        self.port, self.jobs_port, self.agent_port, self.client_port = free_ports(4)


class _Operator:
    def __init__(self, plane, namespace, folder):
        self.lease, self.made = Lease(folder / "lease"), {}
        self._plane, self._namespace, self._folder = plane, namespace, folder
        self._core = f"/api/v1/namespaces/{namespace}"

    def reconcile(self):
        listed = self._plane.clusters(self._namespace)
        clusters = {name: cluster for name, cluster in listed.items() if not cluster["spec"].get("suspend")}
        for name in self.made.keys() - clusters.keys():
            self.remove(name)
        for name in clusters.keys() - self.made.keys():
            made = self.made[name] = _Made()
            secret = {"metadata": {"name": name}, "stringData": {"auth_token": made.token}}
            self._plane.post(f"{self._core}/secrets", secret)
            for pod, options in pods_of(clusters[name]):
                made.options[pod["metadata"]["name"]] = options
                self._plane.post(f"{self._core}/pods", pod)
            status = {"status": {"endpoints": {"dashboard": str(made.jobs_port)}}}
            self._plane.patch(f"{clusters_of(self._namespace)}/{name}/status", status)
        for pod in self._plane.items(f"{self._core}/pods"):
            if pod["spec"].get("nodeName") and "containerStatuses" not in pod["status"]:
                self._run(pod, self.made[pod["metadata"]["labels"]["ray.io/cluster"]])

    def remove(self, name):
        made = self.made.pop(name)
        end_supervisors(made.supervisors)
        if made.scratch:
            shutil.rmtree(made.scratch)
        parameters = {"labelSelector": f"ray.io/cluster={name}", "gracePeriodSeconds": 0}
        self._plane.http.delete(f"{self._core}/pods", params=parameters).raise_for_status()
        self._plane.http.delete(f"{self._core}/secrets/{name}").raise_for_status()

    def _run(self, pod, made):
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
        is_head = pod["metadata"]["labels"]["ray.io/node-type"] == "head"
        if container["image"] == UNKNOWN_IMAGE:
            phase, state = "Pending", {"waiting": {"reason": "ImagePullBackOff", "message": "manifest unknown"}}
        elif is_head or self._head_answers(made):  # as KubeRay's init container waits
            made.supervisors.append(self._start(container, made.options[name], made, is_head))
            phase, state = "Running", {"running": {}}
        else:
            return
        containers = [{"name": container["name"], "state": state}]
        status = {"phase": phase, "podIP": "127.0.0.1", "hostIP": "127.0.0.1", "containerStatuses": containers}
        self._plane.patch(f"{self._core}/pods/{name}/status", {"status": status})

    def _head_answers(self, made):
        try:
            return bool(made.supervisors and httpx.get(f"http://127.0.0.1:{made.jobs_port}/api/jobs/", trust_env=False))
        except httpx.TransportError:
            return False

    def _secret(self, source):
        found = self._plane.http.get(f"{self._core}/secrets/{source['secretRef']['name']}").raise_for_status().json()
        return {name: base64.b64decode(value).decode() for name, value in found["data"].items()}

    def _start(self, container, options, made, is_head):
        made.scratch = made.scratch or Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        (made.scratch / "ray_bootstrap_config.yaml").write_text("{}\n")  # whatever the manifest does
        if is_head:
            ray = ["-m", "ray.scripts.scripts", "start", "--head", f"--port={made.port}", f"--temp-dir={made.scratch}"]
            ray += ["--dashboard-host=127.0.0.1", f"--dashboard-port={made.jobs_port}"]
            ray += [f"--dashboard-agent-listen-port={made.agent_port}", f"--ray-client-server-port={made.client_port}"]
        else:
            ray = ["-c", local._JOINING_COMMAND, "start", f"--address=127.0.0.1:{made.port}"]
            ray += ["--dashboard-agent-listen-port=0"]
        ray += ["--block", "--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"]
        line = " && ".join([*container.get("args", []), " ".join([shlex.join([str(engine_python()), *ray]), *options])])
        variables = {
            **{each["name"]: each.get("value", "") for each in container["env"]},
            **{name: value for each in container.get("envFrom", []) for name, value in self._secret(each).items()},
            **local._NODE_VARIABLES,
            **dict.fromkeys(("HOME", "TMPDIR"), str(made.scratch)),
            "PATH": os.environ["PATH"],
            "PYTHONPATH": NODES_PYTHON_PATH,
            "RAY_AUTH_TOKEN": made.token,
        }
        return self.lease.start(["bash", "-c", "--", line], self._folder / "ray.log", variables, grace=5)
