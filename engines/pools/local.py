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
_NOT_FOR_ENGINES = ("RAY_", "PREFECT_", "MLFLOW_", "PYTHONPATH", "PYTHONHOME")


class _Head(Document):
    address: str
    python: Path
    devices: int
    keeper: ProcessId
    scratch: Path


def release_pool(folder: Path) -> bool:
    """Ends the cluster that the folder records. Tells whether it was running."""
    was_running = False
    if (folder / _RECORD).exists():
        head = _Head.read(folder / _RECORD)
        was_running = head.keeper.find() is not None
        end_keepers([head.keeper])
        shutil.rmtree(head.scratch, ignore_errors=True)
        (folder / _RECORD).unlink()
    (folder / _TOKEN).unlink(missing_ok=True)
    return was_running


class LocalPool:
    """It lives while the flow or a job holds its lease, and for a grace period after that."""

    def __init__(self, folder: Path, python: Path, accelerator: Accelerator, devices: int) -> None:
        self.lease = Lease(folder / "lease")
        self.python = python
        self.devices = accelerator.local_devices(devices)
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
            if self.lease.is_kept_by(head.keeper) and (head.python, head.devices) == (self.python, self.devices):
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
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_ENGINES)}
        own = {"HOME": str(scratch), "TMPDIR": str(scratch), "RAY_AUTH_TOKEN_PATH": str(self._token)}
        environment = {**inherited, **_PRIVATE, **own}

        port, jobs_port, agent_port, client_port = ports
        # A count of TPUs keeps Ray from asking Google's metadata service for one.
        resources = {"CPU": self.devices, "GPU": 0, "TPU": 0, self._accelerator.ray_resource: self.devices}
        command = [
            *(self._plain_python(), "-m", "ray.scripts.scripts", "start", "--head", "--block"),
            f"--node-ip-address={LOOPBACK}",
            f"--port={port}",
            f"--dashboard-host={LOOPBACK}",
            f"--dashboard-port={jobs_port}",
            f"--dashboard-agent-listen-port={agent_port}",
            f"--ray-client-server-port={client_port}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--num-cpus={resources.pop('CPU')}",
            f"--num-gpus={resources.pop('GPU')}",
            f"--resources={json.dumps(resources)}",
            f"--object-store-memory={_OBJECT_STORE_BYTES}",
            f"--temp-dir={scratch}",
            "--disable-usage-stats",
        ]
        keeper = self.lease.start(command, self._log, environment, GRACE_SECONDS)
        address = f"http://{LOOPBACK}:{jobs_port}"
        head = _Head(address=address, python=self.python, devices=self.devices, keeper=keeper, scratch=scratch)
        head.write(self._record)
        return head
