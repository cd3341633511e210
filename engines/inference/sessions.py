"""The sessions of one replica, in the process beside its server, and what that process reports of them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from reprise.artifacts.errors import EngineError
from reprise.engines.inference.base import Completion, Generator, Progress, Sampling
from reprise.engines.system.concurrency import Changes

T = TypeVar("T")


class LocalSessions:
    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.tokens = 0
        self._finished: list[int] = []
        self._requests = 0
        self._was_generating = False
        self._failure: EngineError | None = None
        self._changes = Changes()

    async def progress(self) -> Progress:
        """Waits until the router has something to learn. Raises the server's failure."""
        await self._changes.until(
            lambda: self._failure or self._finished or self._was_generating != (self._requests > 0)
        )
        if self._failure:
            raise self._failure
        self._was_generating = self._requests > 0
        progress = Progress(self._finished, self.tokens, self.generator.take_work(), self._was_generating)
        self._finished, self.tokens = [], 0
        return progress

    def finish_response(self, session: int) -> None:
        self._finished.append(session)
        self._changes.notify()

    async def request(self, request: Callable[[], Awaitable[T]]) -> T:
        """Never ends if the server fails, since an episode would take the error for its own. The group starts anew."""
        self._requests += 1
        self._changes.notify()
        try:
            return await request()
        except EngineError as error:
            self._failure = self._failure or error
        finally:
            self._requests -= 1
            self._changes.notify()
        return await asyncio.Future()


class LocalSession:
    """One group's use of the replica. `number` is that of its `RoutedSession` in the driver."""

    def __init__(self, sessions: LocalSessions, number: int) -> None:
        self._sessions = sessions
        self._generator = sessions.generator
        self._number = number

    async def prefill(self, prompt: Sequence[int], *images: str) -> None:
        await self._sessions.request(lambda: self._generator.prefill(prompt, *images))

    async def complete(self, prompt: Sequence[int], sampling: Sampling, seed: int, *images: str) -> Completion:
        completion = await self._sessions.request(lambda: self._generator.complete(prompt, sampling, seed, *images))
        self._sessions.tokens += len(completion.token_ids)
        return completion

    def finish_response(self) -> None:
        """Makes room for another, while this one is graded."""
        self._sessions.finish_response(self._number)
