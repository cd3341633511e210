"""Every attempt owes its ending to MLflow, Prefect and the webhook. A watcher pays if the flow does not.

The flow holds a lock on its debt. The watcher waits for that lock, which the kernel releases however the flow ends.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import UUID

from pydantic import Field

from reprise.artifacts.files.documents import Document
from reprise.artifacts.files.locks import is_locked, locked
from reprise.artifacts.store.runs import Progress
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.system.processes import spawn
from reprise.flows.servers.local import Services

# Until there is work it imports nothing, and keeps the local servers, which a killed command would let go.
_WATCHER = """
import fcntl, sys
workspace, lease, *own = sys.argv[1:]
fcntl.flock(servers := open(lease, "a"), fcntl.LOCK_SH)
for name in own:
    with open(name, "a") as debt:
        fcntl.flock(debt, fcntl.LOCK_EX)
from reprise.flows.runtime.reconciler import reconcile
reconcile(workspace, own, servers.close)
"""


class OutboxEntry(Document):
    run: str
    flow_run: UUID
    run_count: int
    ending: Progress | None = None
    """None if the flow has not got as far."""
    board: dict[str, tuple[str, Any, str | None]] = {}
    """Prefect's artifacts, if they were not delivered."""
    file: Path | None = Field(default=None, exclude=True)
    is_paid: bool = Field(default=False, exclude=True)

    @property
    def attempt(self) -> str:
        return f"{self.flow_run}-{self.run_count}"

    def save(self) -> None:
        if self.file:
            self.write(self.file)


@contextmanager
def watched(workspace: Workspace, run: str, flow_run: UUID, run_count: int) -> Iterator[OutboxEntry]:
    watch_forgotten(workspace, os.environ)
    debt = OutboxEntry(run=run, flow_run=flow_run, run_count=run_count)
    file = debt.file = workspace.unsettled / f"{debt.attempt}.json"
    with locked(lock_of(file)):
        debt.save()
        watcher = _start_watcher(workspace, os.environ, lock_of(file))
        try:
            yield debt
        finally:
            if debt.is_paid:
                watcher.kill()
                watcher.wait()
                forget(file)


def watch_forgotten(workspace: Workspace, environment: Mapping[str, str]) -> "subprocess.Popen[bytes] | None":
    """For the debts whose watcher has gone too, as when the machine was restarted."""
    is_needed = open_debts(workspace) and not is_locked(collector_lock(workspace))
    return _start_watcher(workspace, environment) if is_needed else None


def open_debts(workspace: Workspace) -> list[Path]:
    """Those of flows that have ended, and that nobody is paying."""
    return [file for file in sorted(workspace.unsettled.glob("*.json")) if not is_locked(lock_of(file))]


def collector_lock(workspace: Workspace) -> Path:
    """One watcher waits out an outage for all, since each would take 200 MB."""
    return workspace.unsettled / "collector"


def forget(file: Path) -> None:
    for each in (file, lock_of(file)):
        each.unlink(missing_ok=True)


def lock_of(file: Path) -> Path:
    return file.with_suffix(".lock")


def _start_watcher(workspace: Workspace, environment: Mapping[str, str], *locks: Path) -> "subprocess.Popen[bytes]":
    lease = Services(workspace).lease.path
    lease.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-c", _WATCHER, *map(str, (workspace.root, lease, *locks))]
    return spawn(command, workspace.unsettled / "watchers.log", environment)
