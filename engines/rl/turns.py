"""Who may use the trainer now and, where it shares its devices with the generators, who may use their memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from reprise.engines.concurrency import Changes
from reprise.engines.trainers.base import Ranks


class Turns:
    """Between turns, a colocated trainer holds no memory."""

    def __init__(self, ranks: Ranks, colocated: bool) -> None:
        self._ranks = ranks
        self._colocated = colocated
        self._opened = asyncio.Event()
        self._lock = asyncio.Lock()
        self._starting = 0
        self._changes = Changes()

    async def open(self) -> None:
        await self.release_trainer(keep_weights=False)
        self._opened.set()

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        await self._opened.wait()
        async with self._lock:
            await self._changes.until(lambda: not self._starting)
            yield

    @asynccontextmanager
    async def generator_starting(self) -> AsyncIterator[None]:
        """A colocated generator takes its memory as it starts. Several may do so at once, but not during a turn."""
        if self._colocated:
            await self._opened.wait()
            async with self._lock:
                self._starting += 1
        try:
            yield
        finally:
            self._starting -= self._colocated
            self._changes.notify()

    async def release_trainer(self, keep_weights: bool) -> None:
        if self._colocated:
            await self._ranks.call("release_memory", keep_weights)

    async def restore_trainer(self) -> None:
        if self._colocated:
            await self._ranks.call("restore_memory")
