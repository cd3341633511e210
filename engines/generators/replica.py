"""One copy of the model that can fail on its own, and the work that it has been given."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from reprise.artifacts.errors import EngineError
from reprise.engines.concurrency import first_of
from reprise.engines.generators.base import Receiver

T = TypeVar("T")
EngineT = TypeVar("EngineT", bound=Receiver, covariant=True)


class ReplicaLostError(Exception):
    """Whoever keeps the replica knows why, and reports it."""


class Replica(Generic[EngineT]):
    def __init__(self, name: str, size: int, engine: EngineT, on_change: Callable[[], None] = lambda: None) -> None:
        self.name = name
        self.size = size
        self.engine = engine
        self.answers = 0
        """Those that it has been given and that are not finished."""
        self.failure: asyncio.Future[EngineError] = asyncio.get_running_loop().create_future()
        self._on_change = on_change
        self._requests = 0
        self._paused = False

    @property
    def is_lost(self) -> bool:
        return self.failure.done()

    @property
    def is_generating(self) -> bool:
        return self._requests > 0 and not self._paused

    def fail(self, error: EngineError) -> None:
        if not self.is_lost:
            self.failure.set_result(error)
            self._on_change()

    async def call(self, request: Callable[[EngineT], Awaitable[T]]) -> T:
        """Ends as soon as the replica has failed, in this call or in any other."""
        if not self.is_lost:
            task = asyncio.ensure_future(request(self.engine))
            try:
                await first_of(task, self.failure)
                if task.done():
                    return task.result()
            except EngineError as error:
                self.fail(error)
            finally:
                task.cancel()
        raise ReplicaLostError

    async def watch(self) -> None:
        """For a replica that nobody replaces: raises its failure."""
        raise await asyncio.shield(self.failure)

    def note_paused(self, paused: bool) -> None:
        self._paused = paused
        self._on_change()

    @contextmanager
    def generating(self) -> Iterator[None]:
        self._requests += 1
        self._on_change()
        try:
            yield
        finally:
            self._requests -= 1
            self._on_change()
