"""What pools on other machines share: the wait for their devices, and the proof that they can run our jobs."""

import secrets
import shlex
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from reprise.artifacts.errors import EngineError, InputError, RepriseError
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.runs import Run
from reprise.engines.pools.base import Demand, RayPool
from reprise.engines.pools.jobs_api import JobsApi
from reprise.engines.pools.launch import JobVariables

_POLL_SECONDS = 1
_REPORT_SECONDS = 15
_OUTAGE_SECONDS = 300
_PROBE_SECONDS = 120
_NO_WORKSPACE, _NO_PYTHON = 41, 42


class Logger(NamedTuple):
    log_info: Callable[[str], None]
    log_warning: Callable[[str], None]


class RemotePool(RayPool):
    def __init__(self, run: Run, python: Path, logger: Logger) -> None:
        recipe: Recipe = run.record.recipe
        self._demand = Demand.of(recipe)
        super().__init__(run.cluster_folder, python, self._demand.devices, JobVariables.of(recipe.pool))
        self._settings = recipe.pool
        self._run = run.id
        self._logger = logger

    @abstractmethod
    def _take(self) -> None: ...

    @abstractmethod
    def _awaited(self) -> str | None:
        """Why the pool is not full yet. Once it is, `_api` is set."""

    @abstractmethod
    def _release(self) -> None: ...

    @contextmanager
    def running(self) -> Iterator[JobsApi]:
        with self.lease.held():
            try:
                self._take()
                self._wait_until_full()
                self._api.patience = min(_OUTAGE_SECONDS, self._settings.timeout_seconds)
                self._require_usable_head()
                yield self._api
            finally:
                try:
                    self._release()
                except RepriseError as error:  # it must not hide how the run ended
                    self._logger.log_warning(f"it could not be released. `reprise down` tries again. {error}")

    def _wait_until_full(self) -> None:
        seconds, start = self._settings.timeout_seconds, time.monotonic()
        said, said_at = None, start
        while reason := self._awaited():
            if time.monotonic() - start > seconds:
                raise EngineError(f"The pool did not fill in {seconds} s (`pool.timeout_seconds`). {reason}")
            if reason != said and (said is None or time.monotonic() - said_at > _REPORT_SECONDS):
                self._logger.log_info(f"waiting. {reason}")
                said, said_at = reason, time.monotonic()
            time.sleep(_POLL_SECONDS)

    def _require_usable_head(self) -> None:
        """A real job would fail without a log in the first case, and stay pending for minutes in the others."""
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
