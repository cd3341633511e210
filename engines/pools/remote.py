"""What pools on other machines share: waiting for their devices, and checking that their head can run a job."""

import secrets
import shlex
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from reprise.artifacts.errors import EngineError, InputError, RepriseError
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.store.runs import Run
from reprise.engines.pools.base import DeviceRequest, Logger, RayPool
from reprise.engines.pools.jobs_api import JobsApi
from reprise.engines.pools.launch import JobVariables

_POLL_SECONDS, _QUEUE_POLL_SECONDS = 1, 3
_REPORT_SECONDS = 15
_OUTAGE_SECONDS = 300
_PROBE_SECONDS = 120
_NO_WORKSPACE, _NO_PYTHON = 41, 42


class Wait(NamedTuple):
    reason: str
    is_queued: bool = False
    """The pool is waiting for its turn, which no timeout cuts short."""


class RemotePool(RayPool):
    """A subclass says how its cluster is acquired, and what is still missing from it."""

    def __init__(self, run: Run, workspace: Path, environment: Environment, logger: Logger) -> None:
        self._recipe = recipe = run.record.recipe
        self._demand = DeviceRequest.of(recipe)
        super().__init__(run.cluster_folder, environment.python, self._demand.devices, JobVariables.of(recipe.pool))
        self._settings = recipe.pool
        self._run = run.id
        self._workspace = workspace
        self._image = environment.image
        self._logger = logger

    @classmethod
    def for_run(cls, run: Run, workspace: Path, environment: Environment, logger: Logger) -> "RemotePool":
        return cls(run, workspace, environment, logger)

    @classmethod
    def require_storage(cls, pool: Pool, workspace: Path, model: str | None) -> None:
        if ":" in str(workspace):
            raise InputError(f"The workspace {workspace} has a colon, which Python's path cannot hold. Rename it.")

    @abstractmethod
    def _acquire(self) -> None:
        """Creates the cluster or connects to it, and records it in the pool's folder."""

    @abstractmethod
    def _waiting_for(self) -> Wait | None:
        """Says what the pool still lacks. Once that is None, `_api` is set."""

    @contextmanager
    def running(self) -> Iterator[JobsApi]:
        with self.lease.held():
            try:
                self._acquire()
                self._wait_until_full()
                self._require_usable_head()
                yield self._api
            finally:
                try:
                    self.release(self._folder)
                except RepriseError as error:  # it must not hide how the run ended
                    self._logger.log_warning(f"the pool could not be released. `reprise down` tries again. {error}")

    def refill(self) -> JobsApi:
        self._wait_until_full()
        self._api.end(self._api.live_jobs())
        return self._api

    def _wait_until_full(self) -> None:
        """The time in a queue does not count. All the rest does, as a queue may admit a broken pool many times."""
        seconds, spent, asked_at = self._settings.timeout_seconds, 0.0, time.monotonic()
        logged, logged_at, was_queued = None, asked_at, False
        while wait := self._waiting_for():
            reason = f"waiting{' in the queue' * wait.is_queued}. {wait.reason}"
            spent += 0 if wait.is_queued or was_queued else time.monotonic() - asked_at
            asked_at, was_queued = time.monotonic(), wait.is_queued
            if spent > seconds:
                raise EngineError(f"The pool did not fill in {seconds} s (`pool.timeout_seconds`). {wait.reason}")
            if reason != logged and (logged is None or time.monotonic() - logged_at > _REPORT_SECONDS):
                self._logger.log_info(reason)
                logged, logged_at = reason, time.monotonic()
            time.sleep(_QUEUE_POLL_SECONDS if wait.is_queued else _POLL_SECONDS)
        self._api.retry_seconds = min(_OUTAGE_SECONDS, seconds)

    def _require_usable_head(self) -> None:
        """Runs a probe job, which checks that the head has the workspace, the interpreter and a matching Ray.

        A real job would fail without a log if the first were missing, and stay pending for minutes without the others.
        """
        job_id, python = f"{self._run}-probe-{secrets.token_hex(4)}", shlex.quote(str(self.python))
        steps = [
            f"test -w {shlex.quote(str(self.lease.path))} || exit {_NO_WORKSPACE}",
            f"command -v {python} || exit {_NO_PYTHON}",
            f"exec {python} -c 'import ray; ray.init()'",  # which compares the releases of Ray and of Python
        ]
        self._api.submit(job_id, "; ".join(steps), {})
        status = self._api.wait(job_id, _PROBE_SECONDS)
        if status is None:
            raise EngineError(f"Ray at {self._api.address} has lost the job {job_id}.")
        if status.exit_code == _NO_WORKSPACE:
            owner = self._folder.stat()
            raise InputError(
                f"Ray's head cannot write to {self._folder}. Set REPRISE_HOME to storage that this machine and all "
                "nodes see at the same path. A workspace is closed to other users, so run the nodes as its owner "
                f"({owner.st_uid}:{owner.st_gid}, which `pool.kubernetes.user` sets for pods), or give it to a group "
                "that they are in, with `chmod -R g+rwX` and `chmod g+s`."
            )
        if status.exit_code == _NO_PYTHON:
            raise InputError(f"Ray's head has no {self.python}. Start the cluster's nodes from the recipe's image.")
        if status.status != "SUCCEEDED":
            ending = " ".join(status.message.split())[-600:]
            raise EngineError(f"{self.python} cannot join the cluster. Start its nodes from the same image. {ending}")
