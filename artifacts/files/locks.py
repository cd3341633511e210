"""File locks. The kernel releases one when its holder dies, so none is ever stale."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[int]:
    """Without `wait`, raises BlockingIOError if another process holds the lock.

    Yields the descriptor. A child that inherits it holds the lock too.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        if wait:
            fcntl.flock(file, mode)
        elif not _try_lock(file, mode):
            raise BlockingIOError(f"{path} is locked")
        yield file.fileno()


def is_locked(path: Path) -> bool:
    try:
        with path.open("r+") as file:
            return not _try_lock(file, fcntl.LOCK_EX)
    except FileNotFoundError:
        return False


def _try_lock(file: IO[str], mode: int) -> bool:
    # Whoever only asks `is_locked` holds the lock for an instant, so one refusal proves nothing.
    for _ in range(5):
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(0.02)
    return False
