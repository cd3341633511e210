"""Handles SIGTERM: a cancel must end the run's job, but a worker that shuts down must leave the job running."""

import logging
import os
import signal
import threading
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import StateType
from prefect.logging.handlers import PrefectConsoleHandler

from reprise.artifacts.store.workspace import Workspace
from reprise.flows.servers.local import OWN_WORKER_VARIABLE, Services

CANCELS = (StateType.CANCELLING, StateType.CANCELLED)
_SECONDS_TO_ASK = 4


class Cancel(BaseException):
    """Like Ctrl-C, it is not caught by `except Exception`."""


class Interruptions:
    """Within its block, a cancel raises `Cancel` in the main thread."""

    def __init__(self, flow_run: UUID, *, is_deployed: bool) -> None:
        self._flow_run = flow_run
        self._is_deployed = is_deployed
        self._is_cancelled = self._is_ignoring = False

    def __enter__(self) -> "Interruptions":
        outlast_the_console()
        self._handles = threading.current_thread() is threading.main_thread()
        if self._handles:
            self._before = signal.signal(signal.SIGTERM, self._on_sigterm)
        return self

    def __exit__(self, *_: object) -> None:
        self.ignore()
        if self._handles and not self._is_cancelled:  # else the worker's own signal may be yet to come
            signal.signal(signal.SIGTERM, self._before)

    def cancel(self) -> None:
        """From any thread, for a flow whose worker is not there to signal it."""
        if self._handles and not self._is_cancelled and not self._is_ignoring:
            self._is_cancelled = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def ignore(self) -> None:
        """From now on the run is being cleaned up."""
        self._is_ignoring = True

    def _on_sigterm(self, *_: Any) -> None:
        if self._is_ignoring:
            return
        if self._is_deployed and not self._is_cancelled and not _is_going_down() and not self._was_cancelled():
            os._exit(128 + signal.SIGTERM)  # as in a crash: the job goes on, and a retry attaches to it
        self._is_cancelled = self._is_ignoring = True
        raise Cancel

    def _was_cancelled(self) -> bool:
        states = []

        def ask() -> None:
            with suppress(Exception), get_client(sync_client=True) as client:
                states.append(client.read_flow_run(self._flow_run).state_type)

        asking = threading.Thread(target=ask, daemon=True)  # the client would wait a minute for a dead server
        asking.start()
        asking.join(_SECONDS_TO_ASK)
        return any(state in CANCELS for state in states)


def outlast_the_console() -> None:
    """A worker reads its flows' output. Once it has died, Prefect's console would end the flow at its next line."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, PrefectConsoleHandler):
            vars(handler.console)["on_broken_pipe"] = partial(setattr, handler.console, "quiet", True)


def _is_going_down() -> bool:
    """`reprise down` cancels its worker's runs."""
    return OWN_WORKER_VARIABLE in os.environ and not Services(Workspace.from_environment()).lease.is_pinned()
