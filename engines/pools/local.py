"""A Ray cluster on this machine, on loopback, behind a token, that calls nobody."""

import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from reprise.artifacts.digests import digest_of
from reprise.artifacts.documents import Document
from reprise.artifacts.files import write_text
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.leases import Lease, end_keepers
from reprise.engines.pools.jobs_api import JobsApi
from reprise.engines.processes import LOOPBACK, ProcessId, reserved_ports, wait_until_ready

GRACE_SECONDS = 120
_START_SECONDS = 180
_RECORD = "head.json"
_TOKEN = "token"
_OBJECT_STORE_BYTES = 256 << 20
# Ray puts about 70 characters after this in the paths of its sockets, which may have 107.
_USABLE_TEMP_ROOT = re.compile(r"[\w/.-]{1,20}", re.ASCII)

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, Ray still sends one report that says so.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Otherwise Ray replaces a loopback address with a routable one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DEDUP_LOGS": "0",
    # Told to stop, the head would first let a cancelled job go on for half a minute.
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
}
# The switch that keeps Ray on loopback also makes its command refuse to join a cluster. This undoes the second alone.
_JOINING_COMMAND = f"""
from ray._private import ray_constants, services
from ray.scripts import scripts
services.get_node_ip_address = lambda address=None: "{LOOPBACK}"
ray_constants.ENABLE_RAY_CLUSTER = True
scripts.main()
"""
_NOT_FOR_ENGINES = ("RAY_", "PREFECT_", "MLFLOW_", "PYTHONPATH", "PYTHONHOME")


class _Head(Document):
    address: str
    python: Path
    devices: int
    keeper: ProcessId
    scratch: Path
    others: list[ProcessId] = []
    """The keepers of the other nodes."""


def release_pool(folder: Path) -> bool:
    """Ends the cluster that the folder records. Tells whether it was running."""
    was_running = False
    if (folder / _RECORD).exists():
        head = _Head.read(folder / _RECORD)
        was_running = head.keeper.find() is not None
        end_keepers([*head.others, head.keeper])
        shutil.rmtree(head.scratch, ignore_errors=True)
        (folder / _RECORD).unlink()
    (folder / _TOKEN).unlink(missing_ok=True)
    return was_running


class LocalPool:
    """It lives while the flow or a job holds its lease, and for a grace period after that."""

    def __init__(self, folder: Path, python: Path, accelerator: Accelerator, devices: int, nodes: int = 1) -> None:
        self.lease = Lease(folder / "lease")
        self.python = python
        self.devices = accelerator.local_devices(devices)
        self._nodes = nodes
        self._accelerator = accelerator
        self._folder = folder
        self._record = folder / _RECORD
        self._token = folder / _TOKEN
        self._log = folder / "ray.log"

    @contextmanager
    def running(self) -> Iterator[JobsApi]:
        """Takes over the cluster of a flow that crashed, or starts one. Ends it when the block does."""
        with self.lease.held(), reserved_ports(4) as ports:
            try:
                head = self._survivor() or self._start(ports)
                self._scratch = head.scratch
                self._api = JobsApi(head.address, self._token.read_text(), self._log)
                wait_until_ready("Ray", self._api.is_ready, head.keeper, self._log, _START_SECONDS)
                self._add_nodes(head, ports[0])
                yield self._api
            finally:
                release_pool(self._folder)

    def submit(self, job_id: str, arguments: Sequence[str], code: Path, log: Path) -> None:
        """Runs the environment's Python as a job, with `code` on its path."""
        environment = {"PYTHONPATH": str(self._plain(code)), "PYTHONUNBUFFERED": "1", "HOME": str(Path.home())}
        self._api.submit(job_id, [self._plain_python(), *arguments], log, environment)

    def _plain(self, folder: Path) -> Path:
        """A link to the folder. Ray hands its interpreter's path to a shell unquoted, and expands `$` in variables."""
        link = self._scratch / digest_of(str(folder))[:12]
        if not link.is_symlink():
            link.symlink_to(folder)
        return link

    def _plain_python(self) -> str:
        return str(self._plain(self.python.parents[1]) / "bin" / self.python.name)

    def _survivor(self) -> _Head | None:
        if self._record.exists():
            head = _Head.read(self._record)
            is_alike = (head.python, head.devices, 1 + len(head.others)) == (self.python, self.devices, self._nodes)
            if is_alike and all(map(self.lease.is_kept_by, [head.keeper, *head.others])):
                return head
            release_pool(self._folder)
        return None

    def _start(self, ports: list[int]) -> _Head:
        temp_root = tempfile.gettempdir()
        temp_root = temp_root if _USABLE_TEMP_ROOT.fullmatch(temp_root) else "/tmp"
        scratch = self._scratch = Path(tempfile.mkdtemp(prefix="ray-", dir=temp_root))
        # Without this file in its home, Ray asks the metadata services of three clouds where it is.
        write_text(scratch / "ray_bootstrap_config.yaml", "{}\n")
        write_text(self._token, secrets.token_hex(32), private=True)
        port, jobs_port, agent_port, client_port = ports
        keeper = self._start_node(
            "--head",
            f"--port={port}",
            f"--dashboard-host={LOOPBACK}",
            f"--dashboard-port={jobs_port}",
            f"--dashboard-agent-listen-port={agent_port}",
            f"--ray-client-server-port={client_port}",
            f"--temp-dir={scratch}",
        )
        address = f"http://{LOOPBACK}:{jobs_port}"
        head = _Head(address=address, python=self.python, devices=self.devices, keeper=keeper, scratch=scratch)
        head.write(self._record)
        return head

    def _add_nodes(self, head: _Head, port: int) -> None:
        while 1 + len(head.others) < self._nodes:
            head.others.append(self._start_node(f"--address={LOOPBACK}:{port}", "--dashboard-agent-listen-port=0"))
            head.write(self._record)
            wait_until_ready(
                "A node of Ray",
                lambda: self._api.nodes() > len(head.others),
                head.others[-1],
                self._log,
                _START_SECONDS,
            )

    def _start_node(self, *flags: str) -> ProcessId:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_ENGINES)}
        own = {"HOME": str(self._scratch), "TMPDIR": str(self._scratch), "RAY_AUTH_TOKEN_PATH": str(self._token)}
        devices = self.devices // self._nodes
        # A count of TPUs keeps Ray from asking Google's metadata service for one.
        resources = {"CPU": devices, "GPU": 0, "TPU": 0, self._accelerator.ray_resource: devices}
        ray = ["-m", "ray.scripts.scripts"] if "--head" in flags else ["-c", _JOINING_COMMAND]
        command = [
            *(self._plain_python(), *ray, "start", "--block", *flags),
            f"--node-ip-address={LOOPBACK}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--num-cpus={resources.pop('CPU')}",
            f"--num-gpus={resources.pop('GPU')}",
            f"--resources={json.dumps(resources)}",
            f"--object-store-memory={_OBJECT_STORE_BYTES}",
            "--disable-usage-stats",
        ]
        return self.lease.start(command, self._log, {**inherited, **_PRIVATE, **own}, GRACE_SECONDS)
