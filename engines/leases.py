"""Processes that live only while somebody wants them, so that not even `kill -9` leaves them for good.

A lease is a file. Whoever wants its processes holds a shared lock on it, which the kernel releases when the
holder dies. Each process runs under a keeper (keeper.py), which ends it once the lease has lapsed.
"""

import fcntl
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from reprise.engines.processes import ProcessId, end_processes, spawn

KEEPER_PATIENCE_SECONDS = 10


class Lease:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._pin = path.with_suffix(".pinned")

    @contextmanager
    def held(self) -> Iterator[None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    def pin(self) -> None:
        """Keeps the lease without a holder."""
        self._pin.touch()

    def unpin(self) -> None:
        self._pin.unlink(missing_ok=True)

    def is_held(self) -> bool:
        try:
            with self.path.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def is_wanted(self) -> bool:
        return self._pin.exists() or self.is_held()

    def start(self, command: Sequence[str], log: Path, environment: Mapping[str, str], grace: float) -> ProcessId:
        """Starts the command under a keeper, which waits `grace` seconds for a new holder."""
        keeper = [sys.executable, "-m", "reprise.engines.keeper", str(self.path), str(grace)]
        return ProcessId.of(spawn([*keeper, *command], log, environment).pid)


def end_keepers(keepers: Sequence[ProcessId]) -> None:
    end_processes([process for keeper in keepers if (process := keeper.find())], 2 * KEEPER_PATIENCE_SECONDS)
