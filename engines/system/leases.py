"""Processes that live only while somebody wants them, so that not even `kill -9` leaves them for good.

A lease is a file. Whoever wants its processes holds a shared lock on it, which the kernel releases when the
holder dies. Each process runs under a supervisor (supervisor.py), which ends it once the lease has lapsed.
"""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Literal

from reprise.artifacts.files.locks import is_locked, locked
from reprise.engines.system.processes import ProcessId, end_processes, spawn

SUPERVISOR_GRACE_SECONDS = 10
AfterExit = Literal["end", "restart", "restart all"]
"""What a supervisor does when its command ends. `restart` leaves what the command had started."""


class Lease:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._pin = path.with_suffix(".pinned")

    def held(self) -> AbstractContextManager[int]:
        return locked(self.path, shared=True)

    def pin(self) -> None:
        """Keeps the lease without a holder."""
        self._pin.touch()

    def unpin(self) -> None:
        self._pin.unlink(missing_ok=True)

    def is_pinned(self) -> bool:
        return self._pin.exists()

    def is_wanted(self) -> bool:
        return self.is_pinned() or is_locked(self.path)

    def note_lapse(self, supervisor: int) -> None:
        with suppress(OSError):  # the workspace may have gone
            self._lapse(supervisor).touch()

    def forget_lapse(self, supervisor: int) -> None:
        self._lapse(supervisor).unlink(missing_ok=True)

    def is_kept_by(self, supervisor: ProcessId) -> bool:
        """A supervisor that has begun to stop is waited for, so that its ports are free."""
        if self._lapse(supervisor.pid).exists():
            end_supervisors([supervisor])
            self.forget_lapse(supervisor.pid)
        return supervisor.find() is not None

    def _lapse(self, supervisor: int) -> Path:
        return self.path.with_suffix(f".lapsed-{supervisor}")

    def start(
        self,
        command: Sequence[str],
        log: Path,
        environment: Mapping[str, str],
        grace: float,
        after_exit: AfterExit = "end",
    ) -> ProcessId:
        """Starts the command under a supervisor, which waits `grace` seconds for a new holder."""
        supervisor = [sys.executable, "-m", "reprise.engines.system.supervisor", str(self.path), str(grace), after_exit]
        return ProcessId.of(spawn([*supervisor, *command], log, environment).pid)


def end_supervisors(supervisors: Sequence[ProcessId]) -> None:
    end_processes(
        [process for supervisor in supervisors if (process := supervisor.find())], 2 * SUPERVISOR_GRACE_SECONDS
    )
