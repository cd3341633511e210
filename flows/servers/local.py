"""The local Prefect server, MLflow server and worker: on loopback, with nothing reported to anyone."""

import base64
import errno
import logging
import os
import secrets
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated
from urllib.parse import urlsplit

import httpx
import psutil
from pydantic import Field

from reprise.artifacts.errors import EngineError, InputError, TransientError
from reprise.artifacts.faults import is_untrusted, retried, service_error
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import Document
from reprise.artifacts.files.locks import locked
from reprise.artifacts.redaction import without_credentials
from reprise.artifacts.store.workspace import HOME_VARIABLE, Workspace
from reprise.engines.system.access import is_healthy
from reprise.engines.system.leases import AfterExit, Lease, end_supervisors
from reprise.engines.system.processes import GC_THRESHOLD, LOOPBACK, ProcessId, end_processes, wait_until_ready
from reprise.flows.servers import PASSWORD_HEADER, PASSWORD_VARIABLE
from reprise.flows.servers.declaration import work_pool

OWN_WORKER_VARIABLE = "REPRISE_OWN_WORKER"
_START_SECONDS = 180
_GRACE_SECONDS = 2
_SECONDS_TO_CANCEL = 20
# As `python -m`. By default, the garbage collector takes a third of the time of these servers' imports.
_WITH_RARE_COLLECTIONS = (
    f"import gc, runpy, sys; gc.set_threshold({GC_THRESHOLD}); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)

QUIET = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}


@dataclass(frozen=True)
class Server:
    title: str
    variable: str
    """The usual variable, with which a team names a server of its own."""
    default_port: int
    api_path: str
    tls_variables: tuple[str, ...]
    """Its client's own ways to trust a certificate."""

    @property
    def name(self) -> str:
        return self.title.lower()

    @property
    def port_variable(self) -> str:
        return f"REPRISE_{self.title.upper()}_PORT"


PREFECT = Server(
    "Prefect", "PREFECT_API_URL", 4200, "/api", ("PREFECT_API_SSL_CERT_FILE", "PREFECT_API_TLS_INSECURE_SKIP_VERIFY")
)
MLFLOW = Server(
    "MLflow", "MLFLOW_TRACKING_URI", 5000, "", ("MLFLOW_TRACKING_SERVER_CERT_PATH", "MLFLOW_TRACKING_INSECURE_TLS")
)
_WORKER = "worker"
_RETRIED_CODES = "PREFECT_CLIENT_RETRY_EXTRA_CODES"


class _Started(Document):
    supervisor: Annotated[ProcessId, Field(alias="keeper")]
    url: str | None


class Services:
    """The workspace's own servers. They run while a command uses them, and from `reprise up` to `reprise down`."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.lease = Lease(workspace.services / "lease")
        self.password_files = {server: workspace.services / f"{server.name}-password" for server in (PREFECT, MLFLOW)}
        self._inherited = dict(os.environ)
        self._folder = workspace.services
        self._urls: dict[Server, str] = {}

    @contextmanager
    def running(
        self, servers: Sequence[Server] = (PREFECT, MLFLOW), meanwhile: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Starts the servers that are not there yet. Afterwards stops them, unless somebody else wants them.

        `meanwhile` is called once their addresses are known, and before they are waited for.
        """
        try:
            with self.lease.held():
                with locked(self._folder / "lock"):
                    started = self._start_servers(servers)
                meanwhile()  # not under the lock, for which other commands wait
                for server, each in started.items():
                    self._wait_for(server, each.supervisor)
                yield
        finally:
            if not self.lease.is_wanted():
                self.stop()

    def start_worker(self) -> None:
        with locked(self._folder / "lock"):
            if self._find(_WORKER) is None:
                command = ["prefect", "--no-prompt", "worker", "start", f"--pool={work_pool()}", "--type=process"]
                own = {"PREFECT_WORKER_QUERY_SECONDS": "2", OWN_WORKER_VARIABLE: "1"}
                self._launch(_WORKER, command, self.client_variables() | own, url=None)

    def end_workers_flows(self, seconds_to_save: int = 0) -> None:
        """A worker that is stopped does not wait for its flows, which then have no time to save."""
        supervisor = (started := self._find(_WORKER)) and started.supervisor.find()
        flows = []
        for process in supervisor.children(recursive=True) if supervisor else []:
            with suppress(psutil.Error):
                if process.cmdline()[-2:] == ["-m", "prefect.engine"]:
                    flows.append(process)
        end_processes(flows, seconds_to_save + _SECONDS_TO_CANCEL)

    def worker_variables(self) -> dict[str, str]:
        """Empty if no worker runs."""
        supervisor = (started := self._find(_WORKER)) and started.supervisor.find()
        return supervisor.environ() if supervisor else {}

    def stop(self, *, worker_only: bool = False) -> bool:
        """Tells whether anything was running."""
        with locked(self._folder / "lock"):
            found = False
            # The worker first, so that its flow runs can still report how they ended.
            for names in ([_WORKER], [] if worker_only else [PREFECT.name, MLFLOW.name]):
                supervisors = [started.supervisor for name in names if (started := self._find(name))]
                found |= bool(supervisors)
                end_supervisors(supervisors)
            return found

    def is_running(self) -> bool:
        return any(self._find(name) for name in (_WORKER, PREFECT.name, MLFLOW.name))

    def serves(self, server: Server, url: str) -> bool:
        """Whether the workspace's own server is running at that address."""
        started = self._record(server.name)
        return bool(started and started.url == url and started.supervisor.find())

    def is_local(self, server: Server) -> bool:
        return server in self._urls

    def api_url(self, server: Server) -> str:
        return self._urls.get(server) or self._inherited[server.variable]

    def shown_url(self, server: Server) -> str:
        return without_credentials(self.api_url(server))

    def client_variables(self) -> dict[str, str]:
        variables = self.mlflow_variables() | {PREFECT.variable: self.api_url(PREFECT)}
        variables[_RETRIED_CODES] = self._inherited.get(_RETRIED_CODES, "500,504")  # it repeats 408, 429, 502 and 503
        if self.is_local(PREFECT):
            home = self._folder / PREFECT.name
            variables |= {
                "PREFECT_HOME": str(home),
                "PREFECT_PROFILES_PATH": str(home / "profiles.toml"),
                "PREFECT_PROFILE": "local",
                "PREFECT_API_AUTH_STRING": self.password(PREFECT),
            }
        return variables

    def mlflow_variables(self) -> dict[str, str]:
        """With these, MLflow's client finds the local server's password itself."""
        direct = self._inherited.get("no_proxy") or self._inherited.get("NO_PROXY")
        return QUIET | {
            HOME_VARIABLE: str(self.workspace.root),
            MLFLOW.variable: self.api_url(MLFLOW),
            "no_proxy": f"{direct},{LOOPBACK}" if direct else LOOPBACK,
        }

    def password(self, server: Server) -> str:
        """Prefect's API starts processes, and MLflow's says what is served, so other users must not reach them."""
        if not (file := self.password_files[server]).exists():
            user = "reprise:" if server is PREFECT else ""  # Prefect's page asks for both in one field
            write_text(file, user + secrets.token_urlsafe(24), private=True)
        return file.read_text().strip()

    def _start_servers(self, servers: Sequence[Server]) -> dict[Server, _Started]:
        if not self.is_running():
            self.lease.unpin()  # left by a `reprise up` before the machine restarted
        # Every refusal comes before the first start.
        self._urls = {server: url for server in servers if (url := self._local_url(server))}
        if len({urlsplit(url).port for url in self._urls.values()}) < len(self._urls):
            raise InputError(f"{PREFECT.port_variable} and {MLFLOW.port_variable} are the same. Change one of them.")
        return {server: self._find(server.name) or self._launch_server(server) for server in self._urls}

    def _wait_for(self, server: Server, supervisor: ProcessId) -> None:
        """With the password, or a server that another workspace starts at the same moment would pass for ours."""
        url, password, log = self._urls[server], self.password(server), self._folder / server.name / "server.log"
        if server is PREFECT:
            route, headers = "admin/version", {"Authorization": f"Basic {base64.b64encode(password.encode()).decode()}"}
        else:
            route, headers = "version", {PASSWORD_HEADER: password}
        try:
            wait_until_ready(
                server.title, partial(is_healthy, f"{url}/{route}", headers), supervisor, log, _START_SECONDS
            )
        except EngineError:
            if supervisor.find() is None and (problem := _port_problem(server, urlsplit(url).port or 0)):
                raise InputError(problem) from None
            raise

    def _local_url(self, server: Server) -> str | None:
        """None when the server is the team's own."""
        started, given = self._find(server.name), self._inherited.get(server.variable, "").rstrip("/")
        port = self._port(server)
        url = started.url if started else f"http://{LOOPBACK}:{port}{server.api_path}"
        problem = None if started else _port_problem(server, port)
        if given and (given != url or problem):
            require_answer(server, given)
            return None
        if problem:
            raise InputError(problem)
        return url

    def _port(self, server: Server) -> int:
        port = self._inherited.get(server.port_variable) or str(server.default_port)
        if not (port.isdecimal() and 0 < int(port) < 65536):
            raise InputError(
                f"{server.port_variable} is `{port}`. Set it to a port, such as {server.default_port + 1}."
            )
        return int(port)

    def _launch_server(self, server: Server) -> _Started:
        logging.getLogger("reprise").info("%-9s starting %s", "services", server.title)
        url, home = self._urls[server], self._folder / server.name
        address = [f"--host={LOOPBACK}", f"--port={urlsplit(url).port}"]
        if server is PREFECT:
            command = ["prefect", "--no-prompt", "server", "start", *address]
            variables = self.client_variables() | {
                "PREFECT_SERVER_API_AUTH_STRING": self.password(PREFECT),
                "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url.removesuffix(server.api_path),
                "PREFECT_SERVER_UI_API_URL": server.api_path,
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
            }
        else:
            # Relative to the server's folder: a URI would need its own quoting for odd paths.
            stores = ["--backend-store-uri=sqlite:///mlflow.db", "--artifacts-destination=artifacts"]
            command = ["mlflow", "server", *address, "--workers=1", "--app-name=reprise", *stores]
            variables = QUIET | {
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
                PASSWORD_VARIABLE: self.password(MLFLOW),
            }
        return self._launch(server.name, command, variables, url)

    def _launch(self, name: str, command: list[str], variables: Mapping[str, str], url: str | None) -> _Started:
        log = self._folder / name / "server.log"
        after_exit: AfterExit = "restart" if name == _WORKER else "restart all"  # a worker's runs go on without it
        environment = {**self._inherited, **variables}
        python = [sys.executable, *(["-c", _WITH_RARE_COLLECTIONS] if url else ["-m"])]
        supervisor = self.lease.start([*python, *command], log, environment, _GRACE_SECONDS, after_exit)
        started = _Started(supervisor=supervisor, url=url)
        started.write(self._folder / f"{name}.json")
        return started

    def _find(self, name: str) -> _Started | None:
        started = self._record(name)
        return started if started and self.lease.is_kept_by(started.supervisor) else None

    def _record(self, name: str) -> _Started | None:
        file = self._folder / f"{name}.json"
        return _Started.read(file) if file.exists() else None


def _port_problem(server: Server, port: int) -> str | None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        state = (
            "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({os.strerror(error.errno or 0)})"
        )
        return (
            f"Port {port}, which {server.title} needs, {state}. Set {server.port_variable} to a free port above 1023, "
            f"or {server.variable} to use a server that runs already."
        )
    return None


def require_answer(server: Server, url: str) -> None:
    """For a team's own server. It needs no login."""
    if server is MLFLOW and not url.startswith("http") and ("://" in url or url == "databricks"):
        return  # a database, or a service that MLflow's own client knows
    problem = f"{server.title} does not answer at {url}"
    advice = (
        f"Set {server.variable} to an address such as http://host:{server.default_port}{server.api_path}, "
        "or unset it to use a local server."
    )

    def ask() -> None:
        try:
            if httpx.get(f"{url}/health", timeout=10).status_code == httpx.codes.NOT_FOUND:
                raise InputError(f"{problem}. {advice}")
        except (httpx.TransportError, httpx.InvalidURL) as error:
            # The client may have certificates of its own, which it is for the client to judge.
            if not (is_untrusted(error) and any(map(os.environ.get, server.tls_variables))):
                raise service_error(f"{problem} ({type(error).__name__}).", error, advice) from None

    try:
        retried(ask)
    except TransientError as error:
        raise InputError(f"{error} {advice}") from None
