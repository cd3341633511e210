"""Lets the trainer and the generators borrow each other's idle CPU cores.

A process that is computing holds a lock on one byte of a shared file, and divides the cores by the number of locks.
The kernel drops a lock however its process ends. The control plane imports this module, so torch is imported late.
"""

import functools
import os
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_VARIABLE = "REPRISE_SHARED_CORES"
_REFRESH_SECONDS = 0.02


class Cores:
    """This process's share of `count` cores."""

    def __init__(self, file: str, count: int) -> None:
        self._file = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._count = count
        self._own: int | None = None
        self._refreshed = 0.0

    def take(self) -> None:
        """Sets torch's threads to the current share. It is cheap enough to call for each layer."""
        import torch

        if self._own is not None and time.monotonic() - self._refreshed < _REFRESH_SECONDS:
            return
        self._refreshed, places = time.monotonic(), range(self._count)
        if self._own is None:
            self._own = next((place for place in places if self._lock(place, os.F_TLOCK)), None)
        others = sum(not self._lock(place, os.F_TEST) for place in places)
        if (threads := max(1, self._count // (1 + others))) != torch.get_num_threads():
            torch.set_num_threads(threads)

    def release(self) -> None:
        import torch

        if self._own is not None:
            self._lock(self._own, os.F_ULOCK)
            self._own = None
            torch.set_num_threads(1)

    def _lock(self, place: int, command: int) -> bool:
        os.lseek(self._file, place, os.SEEK_SET)
        try:
            os.lockf(self._file, command, 1)
        except (BlockingIOError, PermissionError):
            return False
        return True


def sharing_variables() -> dict[str, str]:
    """Turns sharing on, among this user's processes that run on the same cores."""
    cores = zlib.crc32(str(sorted(os.sched_getaffinity(0))).encode())
    return {_VARIABLE: f"{tempfile.gettempdir()}/reprise-cores-{os.getuid()}-{cores:x}"}


@functools.cache
def _shared() -> Cores | None:
    file = os.environ.get(_VARIABLE)
    return Cores(file, len(os.sched_getaffinity(0))) if file else None


def take(*_: Any, **__: Any) -> None:
    if cores := _shared():
        cores.take()


def release(*_: Any, **__: Any) -> None:
    if cores := _shared():
        cores.release()


@contextmanager
def sharing() -> Iterator[None]:
    """A training step is long, so its share is refreshed after each module, forward and backward."""
    if not _shared():
        yield
        return
    import torch

    def after_module(_: torch.nn.Module, __: Any, output: Any) -> None:
        take()
        if isinstance(output, torch.Tensor) and output.grad_fn:
            output.register_hook(take)

    take()
    try:
        with torch.nn.modules.module.register_module_forward_hook(after_module):
            yield
    finally:
        release()
