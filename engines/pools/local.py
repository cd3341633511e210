"""The `local` pool: a Ray cluster on this machine. It listens on loopback, needs a token, and sends no telemetry."""

import os
import secrets
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import psutil
from pydantic import Field

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.files.atomic import files_under, write_text
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.documents import Document
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.store.runs import Run, SubmittedJob, run_lock
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.images.spec import spec_of
from reprise.engines.images.virtualenv import check_interpreter, ensure_environment
from reprise.engines.pools.base import (
    BUILD_KEYS,
    RAY_VARIABLES,
    DeviceRequest,
    Logger,
    PoolGc,
    RayPool,
    pool_lease,
    require_only,
)
from reprise.engines.pools.jobs_api import JobsApi
from reprise.engines.pools.launch import JobVariables
from reprise.engines.system.leases import end_supervisors
from reprise.engines.system.processes import (
    FIXED_NAMES,
    LOOPBACK,
    ProcessId,
    end_processes,
    folder_for_sockets,
    reserved_ports,
    wait_until_ready,
)

_GRACE_SECONDS = 120
_START_SECONDS = 180
_OUTAGE_SECONDS = 30
_RECORD = "head.json"
_TOKEN = "token"
_OBJECT_STORE_BYTES = 256 << 20

_NODE_VARIABLES = {
    **RAY_VARIABLES,
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray replaces a loopback address with a routable one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": "lo",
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
    """The record of a running cluster, from which another process can take it over or stop it."""

    address: str
    python: Path
    devices: int
    supervisor: Annotated[ProcessId, Field(alias="keeper")]
    scratch: Path
    others: list[ProcessId] = []
    """The supervisors of the other nodes."""
    declared: list[str] = []
    """The Ray resource of the devices, and their `pool.device_type` if there is one."""
    host: str | None = None

    @property
    def supervisors(self) -> list[ProcessId]:
        """One for each node, with the head's last."""
        return [*self.others, self.supervisor]


class LocalPool(RayPool):
    """It lives while the flow or a job holds its lease, and for a grace period after that."""

    kind = "local"

    def __init__(
        self,
        folder: Path,
        python: Path,
        accelerator: Accelerator,
        devices: int,
        nodes: int = 1,
        device_type: str | None = None,
        variables: JobVariables | None = None,
    ) -> None:
        variables = variables or JobVariables()
        variables = replace(variables, defaults={"HOME": str(Path.home()), **variables.defaults})
        super().__init__(folder, python, accelerator.local_devices(devices), variables)
        self._demand = DeviceRequest(accelerator, self.devices // nodes, nodes, device_type)
        self._declared = [accelerator.ray_resource, *self._demand.node_labels.values()]
        self._nodes = nodes
        self._record = folder / _RECORD
        self._token = folder / _TOKEN
        self._log = folder / "ray.log"

    @classmethod
    def require_image(cls, image: Image) -> None:
        if not image.python:
            require_only(image, BUILD_KEYS, "the local pool runs a virtual environment and no image")
            return
        require_only(image, ["python"], "`image.python` is used as it is")
        if not (Path(image.python).is_file() and os.access(image.python, os.X_OK)):
            raise InputError(f"`image.python` is {image.python}, which is no program on this machine. Check the path.")

    @classmethod
    def environment(cls, recipe: Recipe, images: Path, log: Path, log_info: Callable[[str], None]) -> Environment:
        if recipe.image.python:
            return check_interpreter(Path(recipe.image.python), spec_of(recipe), log)
        return ensure_environment(spec_of(recipe), images, log, log_info, recipe.image)

    @classmethod
    def for_run(cls, run: Run, workspace: Path, environment: Environment, logger: Logger) -> "LocalPool":
        need, variables = DeviceRequest.of(run.record.recipe), JobVariables.of(run.record.recipe.pool)
        folder, python = run.cluster_folder, environment.python
        return cls(folder, python, need.accelerator, need.devices, need.nodes, need.device_type, variables)

    @classmethod
    def require_within_reach(cls, folder: Path) -> None:
        head = _Head.read(folder / _RECORD) if (folder / _RECORD).exists() else None
        if head and head.host not in (None, socket.gethostname()) and not head.supervisor.find():
            job = SubmittedJob.latest(folder.parents[1])
            if pool_lease(folder).is_wanted() or (job and job.is_alive()):
                raise InputError(
                    f"The run's job is still running on {head.host}, in a `local` pool that only that machine reaches. "
                    "Retry there, or once the job has ended. `reprise down` saves its step and stops it."
                )

    @classmethod
    def release(cls, folder: Path) -> bool:
        cls.require_within_reach(folder)
        was_running = False
        if (folder / _RECORD).exists():
            head = _Head.read(folder / _RECORD)
            was_running = head.supervisor.find() is not None
            end_supervisors(head.supervisors)
            end_processes(_orphans(head), patience=0)
            shutil.rmtree(head.scratch, ignore_errors=True)
            (folder / _RECORD).unlink()
        (folder / _TOKEN).unlink(missing_ok=True)
        return was_running

    @classmethod
    def collect_garbage(cls, gc: PoolGc, named: Pool | None) -> None:
        for run in gc.runs:
            if (run.cluster_folder / _RECORD).exists() and not pool_lease(run.cluster_folder).is_wanted():
                try:
                    with suppress(InputError), run_lock(run.folder):  # a retry may be about to take it over
                        cls._collect(gc, run)
                except RepriseError as error:
                    gc.problems.append(f"Run {run.id}: {error}")

    @classmethod
    def _collect(cls, gc: PoolGc, run: Run) -> None:
        """Removes a cluster whose supervisor has died. A live supervisor stops its own."""
        folder = run.cluster_folder
        if (folder / _RECORD).exists() and not (head := _Head.read(folder / _RECORD)).supervisor.find():
            gc.freed_bytes += sum(path.lstat().st_size for path in files_under(head.scratch) if not path.is_symlink())
            if not gc.is_dry:
                cls.release(folder)
            gc.removed.append({"kind": cls.kind, "name": str(folder), "run": run.id})

    @contextmanager
    def running(self) -> Iterator[JobsApi]:
        with self.lease.held(), reserved_ports(4) as ports:
            try:
                head = self._reusable_cluster() or self._start(ports)
                self._scratch = head.scratch
                self._api = JobsApi(head.address, self._token.read_text(), self._log)
                wait_until_ready("Ray", self._api.is_ready, head.supervisor, self._log, _START_SECONDS)
                self._add_nodes(head, ports[0])
                self._api.retry_seconds = _OUTAGE_SECONDS
                yield self._api
            finally:
                self.release(self._folder)

    def _job_code(self, code: Path) -> Path:
        return self._link_to(code)

    def _link_to(self, folder: Path) -> Path:
        """A link with a plain name: Ray gives Python's path to a shell unquoted, and PYTHONPATH has no escape."""
        link = self._scratch / digest_of(str(folder))[:12]
        if not link.is_symlink():
            link.symlink_to(folder)
        return link

    def _job_python(self) -> str:
        environment = self.python.parent.parent
        return str(self._link_to(environment) / self.python.relative_to(environment))

    def _reusable_cluster(self) -> _Head | None:
        """The cluster that a crashed flow has left, if this run can use it. One that it cannot use is stopped."""
        if self._record.exists():
            head = _Head.read(self._record)
            found = (head.python, head.devices, len(head.supervisors), head.declared)
            is_alike = found == (self.python, self.devices, self._nodes, self._declared)
            if is_alike and all(map(self.lease.is_kept_by, head.supervisors)):
                return head
            self.release(self._folder)
        return None

    def _start(self, ports: list[int]) -> _Head:
        scratch = self._scratch = folder_for_sockets("ray-")
        # Without this file in its home, Ray asks the metadata services of three clouds where it is.
        write_text(scratch / "ray_bootstrap_config.yaml", "{}\n")
        write_text(self._token, secrets.token_hex(32), private=True)
        port, jobs_port, agent_port, client_port = ports
        supervisor = self._start_node(
            0,
            "--head",
            "--no-monitor",  # it serves the autoscaler
            f"--port={port}",
            f"--dashboard-host={LOOPBACK}",
            f"--dashboard-port={jobs_port}",
            f"--dashboard-agent-listen-port={agent_port}",
            f"--ray-client-server-port={client_port}",
            f"--temp-dir={scratch}",
        )
        address = f"http://{LOOPBACK}:{jobs_port}"
        head = _Head(
            address=address,
            python=self.python,
            devices=self.devices,
            supervisor=supervisor,
            scratch=scratch,
            declared=self._declared,
            host=socket.gethostname(),
        )
        head.write(self._record)
        return head

    def _add_nodes(self, head: _Head, port: int) -> None:
        while len(head.supervisors) < self._nodes:
            flags = f"--address={LOOPBACK}:{port}", "--dashboard-agent-listen-port=0"
            head.others.append(self._start_node(len(head.supervisors), *flags))
            head.write(self._record)
            wait_until_ready(
                "A node of Ray",
                lambda: len(self._api.live_nodes()) > len(head.others),
                head.others[-1],
                self._log,
                _START_SECONDS,
            )

    def _start_node(self, number: int, *flags: str) -> ProcessId:
        inherited = inherited_variables(self._demand.accelerator)
        own = {"HOME": str(self._scratch), "TMPDIR": str(self._scratch), "RAY_AUTH_TOKEN_PATH": str(self._token)}
        options = self._demand.start_options(self._demand.per_node)
        ray = ["-m", "ray.scripts.scripts"] if "--head" in flags else ["-c", _JOINING_COMMAND]
        command = [
            *(self._job_python(), *ray, "start", "--block", *flags),
            f"--node-ip-address={LOOPBACK}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            *(f"--{name}={value}" for name, value in options.items()),
            *(f"--labels={name}={value}" for name, value in self._demand.node_labels.items()),
            f"--object-store-memory={_OBJECT_STORE_BYTES}",
            "--disable-usage-stats",
        ]
        variables = {**inherited, **_NODE_VARIABLES, **own, **self._share_of_devices(number)}
        return self.lease.start(command, self._log, variables, _GRACE_SECONDS)

    def _share_of_devices(self, node: int) -> dict[str, str]:
        """Gives each node its own visible devices. Otherwise all nodes of this machine would use the same ones."""
        variable, count = self._demand.accelerator.visible_devices_variable, self._demand.per_node
        if variable is None or self._nodes == 1:
            return {}
        visible = os.environ[variable].split(",") if variable in os.environ else list(map(str, range(self.devices)))
        return {variable: ",".join(each.strip() for each in visible[node * count :][:count])}


def inherited_variables(accelerator: Accelerator) -> dict[str, str]:
    """The variables that engine processes inherit. Of PYTHONPATH, they get only the folders of the vendor's toolkit."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_ENGINES)}
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if accelerator.toolkit and (kept := [each for each in folders if Path(each).is_relative_to(accelerator.toolkit)]):
        variables["PYTHONPATH"] = os.pathsep.join(kept)
    return variables


def variables_without_ray(pool: Pool, code: str) -> dict[str, str]:
    """All the variables of an engine process that is no Ray job. `code` is the folder with Reprise's."""
    of_a_job, inherited = JobVariables.of(pool), inherited_variables(find_accelerator(pool.accelerator))
    paths = [code, of_a_job.fixed.get("PYTHONPATH"), inherited.get("PYTHONPATH")]
    return {
        **inherited,
        **of_a_job.defaults,
        **of_a_job.fixed,
        FIXED_NAMES: " ".join(of_a_job.fixed),
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
    }


def _orphans(head: _Head) -> list[psutil.Process]:
    """The processes that killed supervisors have left. Pids are reused, so their TMPDIR must be this cluster's too."""
    sessions, found = {supervisor.pid for supervisor in head.supervisors}, []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) in sessions and process.environ().get("TMPDIR") == str(head.scratch):
                found.append(process)
    return found
