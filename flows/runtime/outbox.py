"""The outbox: it makes sure that MLflow, Prefect and the webhook learn how each attempt ended, even after a kill.

Each attempt writes an entry and holds a lock on it. A small process waits for that lock, which the kernel releases
however the flow ends, and then runs reconciler.py to deliver what the flow did not.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

from pydantic import Field

from reprise.artifacts.files.documents import Document
from reprise.artifacts.files.locks import is_locked, locked
from reprise.artifacts.store.runs import Progress
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.system.processes import spawn
from reprise.flows.servers.local import Services

# While it waits, it imports nothing, and holds the servers' lease so that they outlive a killed command.
_WAIT_AND_RECONCILE = """
import fcntl, sys
workspace, lease, *own = sys.argv[1:]
fcntl.flock(servers := open(lease, "a"), fcntl.LOCK_SH)
for name in own:
    with open(name, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
from reprise.flows.runtime.reconciler import reconcile
reconcile(workspace, own, servers.close)
"""


class OutboxEntry(Document):
    run: str
    flow_run: UUID
    run_count: int
    ending: Progress | None = None
    """None if the flow has not got as far."""
    artifacts: Annotated[dict[str, tuple[str, Any, str | None]], Field(alias="board")] = {}
    """Prefect's artifacts, if they were not delivered."""
    file: Path | None = Field(default=None, exclude=True)
    is_delivered: bool = Field(default=False, exclude=True)

    @property
    def attempt(self) -> str:
        return f"{self.flow_run}-{self.run_count}"

    def save(self) -> None:
        if self.file:
            self.write(self.file)


@contextmanager
def outbox_entry(workspace: Workspace, run: str, flow_run: UUID, run_count: int) -> Iterator[OutboxEntry]:
    """Unless the block sets `is_delivered`, the reconciler takes over when it ends or its process dies."""
    reconcile_pending(workspace, os.environ)
    entry = OutboxEntry(run=run, flow_run=flow_run, run_count=run_count)
    file = entry.file = workspace.unsettled / f"{entry.attempt}.json"
    with locked(lock_of(file)):
        entry.save()
        reconciler = _start_reconciler(workspace, os.environ, lock_of(file))
        try:
            yield entry
        finally:
            if entry.is_delivered:
                reconciler.kill()
                reconciler.wait()
                remove_entry(file)


def reconcile_pending(workspace: Workspace, environment: Mapping[str, str]) -> "subprocess.Popen[bytes] | None":
    """For the entries whose reconciler has gone too, as when the machine was restarted."""
    is_needed = pending_entries(workspace) and not is_locked(collector_lock(workspace))
    return _start_reconciler(workspace, environment) if is_needed else None


def pending_entries(workspace: Workspace) -> list[Path]:
    """The entries of flows that have ended, and that no process is delivering."""
    return [file for file in sorted(workspace.unsettled.glob("*.json")) if not is_locked(lock_of(file))]


def collector_lock(workspace: Workspace) -> Path:
    """One reconciler waits out an outage for all, since each would take 200 MB."""
    return workspace.unsettled / "collector"


def remove_entry(file: Path) -> None:
    for each in (file, lock_of(file)):
        each.unlink(missing_ok=True)


def lock_of(file: Path) -> Path:
    return file.with_suffix(".lock")


def _start_reconciler(workspace: Workspace, environment: Mapping[str, str], *locks: Path) -> "subprocess.Popen[bytes]":
    lease = Services(workspace).lease.path
    lease.parent.resolve().mkdir(parents=True, exist_ok=True)  # it may be a link to a disk of each machine
    command = [sys.executable, "-c", _WAIT_AND_RECONCILE, *map(str, (workspace.root, lease, *locks))]
    return spawn(command, workspace.unsettled / "watchers.log", environment)
