"""A real etcd, kube-apiserver and kube-scheduler on loopback. Its nodes are only records: nothing runs their pods."""

import os
import re
import secrets
import shutil
import ssl
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from reprise.engines.system.processes import ProcessId, end_processes, spawn, wait_until_ready
from tests.engine_pytest import ROOT
from tests.watching import eventually, free_ports

PROGRAMS = ("etcd", "kube-apiserver", "kube-scheduler")
SEARCH_PATH = os.pathsep.join([str(Path(sys.prefix) / "kubernetes" / "bin"), os.environ["PATH"]])
CRD = Path(os.environ.get("RAYCLUSTER_CRD") or Path(__file__).with_name("raycluster_crd.yaml"))
MERGE = {"Content-Type": "application/merge-patch+json"}


@contextmanager
def control_plane(folder):
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]:
        pytest.skip(f"needs {', '.join(missing)} (conda-forge's etcd and kubernetes-server)")
    with ExitStack() as running:
        yield ControlPlane(folder, running)


class ControlPlane:
    def __init__(self, folder, running):
        self._folder, self._running = folder, running
        self._tokens = {"admin": secrets.token_hex(8), "reprise": secrets.token_hex(8)}
        store, peer, port = free_ports(3)
        self.url, self._certificate = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        (folder / "tokens").write_text("{admin},admin,1,system:masters\n{reprise},reprise,2\n".format(**self._tokens))
        formats = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(*formats, serialization.NoEncryption())
        (folder / "key").write_bytes(key)
        self._start(
            "etcd",
            f"--data-dir={folder}/etcd",
            "--unsafe-no-fsync",
            *(f"--{flag}-client-urls=http://127.0.0.1:{store}" for flag in ("listen", "advertise")),
            *(f"--{flag}-peer-urls=http://127.0.0.1:{peer}" for flag in ("listen", "initial-advertise")),
            f"--initial-cluster=default=http://127.0.0.1:{peer}",
        )
        server = self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{store}",
            *(f"--{flag}-address=127.0.0.1" for flag in ("bind", "advertise")),
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            *(f"--service-account-{flag}-file={folder}/key" for flag in ("key", "signing-key")),
            f"--service-account-issuer={self.url}",
            "--authorization-mode=RBAC",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            # These two wait for controllers that do not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        wait_until_ready("kube-apiserver", self._is_ready, server, folder / "kube-apiserver.log", 180)
        running.callback(self.http.close)
        self._start("kube-scheduler", f"--kubeconfig={self.kubeconfig('admin')}", "--secure-port=0", "--leader-elect=0")
        self.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", yaml.safe_load(CRD.read_text()))
        eventually(lambda: self.http.get("/apis/ray.io/v1/rayclusters").is_success)

    def collect_garbage(self):
        """From now on, an object goes when its owner has."""
        flags = f"--kubeconfig={self.kubeconfig('admin')}", "--secure-port=0", "--leader-elect=0"
        self._start("kube-controller-manager", *flags, "--controllers=garbagecollector")

    def _start(self, name, *flags):
        child = spawn([shutil.which(name, path=SEARCH_PATH), *flags], self._folder / f"{name}.log", {})
        process = ProcessId.of(child.pid)
        self._running.callback(lambda: (end_processes(list(filter(None, [process.find()])), 0), child.wait()))
        return process

    def _is_ready(self):
        with suppress(OSError, httpx.TransportError):
            trust = ssl.create_default_context(cafile=self._certificate)
            headers = {"Authorization": f"Bearer {self._tokens['admin']}"}
            self.http = httpx.Client(base_url=self.url, headers=headers, verify=trust, trust_env=False, timeout=60)
            return self.http.get("/readyz").is_success
        return False

    def kubeconfig(self, user, namespace="default"):
        settings = {
            "clusters": [{"name": "c", "cluster": {"server": self.url, "certificate-authority": "apiserver.crt"}}],
            "users": [{"name": user, "user": {"token": self._tokens[user]}}],
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": user, "namespace": namespace}}],
            "current-context": "test",
        }
        file = self._folder / f"{user}'s {namespace} $é.yaml"
        file.write_text(yaml.safe_dump(settings))
        return file

    def new_namespace(self):
        """With the role that the manual gives, and no more, for the user `reprise`."""
        name = f"team-{secrets.token_hex(3)}"
        self.post("/api/v1/namespaces", {"metadata": {"name": name}})
        role = yaml.safe_load(re.search(r"```yaml\n(apiVersion: rbac.*?)```", manual(), re.DOTALL)[1])
        rights = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{name}"
        self.post(f"{rights}/roles", role)
        binding = {"subjects": [{"kind": "User", "name": "reprise"}], "roleRef": {"kind": "Role", "name": "reprise"}}
        self.post(f"{rights}/rolebindings", {"metadata": {"name": "reprise"}, **binding})
        return name

    def add_node(self, name, resources):
        room = {"cpu": "192", "memory": "2Ti", "pods": "110", **resources}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        self.post("/api/v1/nodes", {"metadata": metadata, "status": {"capacity": room, "allocatable": room}})

    def post(self, route, body, **parameters):
        response = self.http.post(route, json=body, params={"fieldValidation": "Strict", **parameters})
        assert response.is_success, response.text
        return response.json()

    def patch(self, route, body):
        self.http.patch(route, json=body, headers=MERGE).raise_for_status()

    def items(self, route):
        return self.http.get(route).raise_for_status().json()["items"]

    def clusters(self, namespace):
        return {each["metadata"]["name"]: each for each in self.items(clusters_of(namespace))}


def clusters_of(namespace):
    return f"/apis/ray.io/v1/namespaces/{namespace}/rayclusters"


def policies_of(namespace):
    return f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies"


def manual():
    return "".join(page.read_text() for page in sorted((ROOT / "docs").rglob("*.md")))
