"""Routes each group of responses to the least loaded replica, and moves it if that replica is lost.

A whole group stays on one replica, so that its responses share the prompt in that replica's prefix cache.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from reprise.artifacts.errors import EngineError
from reprise.engines.inference.base import Completion, Generator, Receiver, Sampling
from reprise.engines.system.concurrency import Changes, first_of

T = TypeVar("T")
EngineT = TypeVar("EngineT", bound=Receiver, covariant=True)


class ReplicaLostError(Exception):
    """A call went to a replica that has failed. The `ReplicaManager` has the cause, and reports it."""


class Replica(Generic[EngineT]):
    """One copy of the model that can fail on its own, and the work that it has been given."""

    def __init__(self, name: str, size: int, engine: EngineT, on_change: Callable[[], None] = lambda: None) -> None:
        self.name = name
        self.size = size
        self.engine = engine
        self.responses = 0
        """How many it has been given and has not finished."""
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

    async def raise_on_failure(self) -> None:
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


class Router:
    def __init__(self, concurrency: int) -> None:
        self.changes = Changes()
        self.open: list[Replica[Generator]] = []
        """The replicas that take new groups."""
        self.tokens = 0
        """How many have been generated."""
        self._concurrency = concurrency
        self._busy_share = self._busy_seconds = 0.0
        self._counted = time.monotonic()

    async def open_session(self, responses: int) -> "RoutedSession":
        """Waits until a replica has room for that many responses (`rollout.concurrency`)."""
        return RoutedSession(self, await self.changes.until(lambda: self.least_loaded(responses)), responses)

    def least_loaded(self, room_for: int | None = None) -> Replica[Generator] | None:
        def has_room(replica: Replica[Generator]) -> bool:
            return room_for is None or not replica.responses or replica.responses + room_for <= self._concurrency

        candidates = [each for each in self.open if not each.is_lost and has_room(each)]
        return min(candidates, key=lambda each: (each.responses / each.size, -each.size), default=None)

    def busy_seconds(self) -> float:
        """The time spent generating so far, averaged over the devices."""
        return self._busy_seconds + self._busy_share * (time.monotonic() - self._counted)

    def note_change(self) -> None:
        self._busy_seconds, self._counted = self.busy_seconds(), time.monotonic()
        devices = sum(each.size for each in self.open)
        self._busy_share = sum(each.size for each in self.open if each.is_generating) / max(1, devices)
        self.changes.notify()


class RoutedSession:
    """One group's share of a replica. Its calls do not fail: what a lost replica had begun starts again on another."""

    def __init__(self, router: Router, replica: Replica[Generator], responses: int) -> None:
        self._router = router
        self._replica = replica
        self._responses = responses
        replica.responses += responses

    async def prefill(self, prompt: Sequence[int], *images: str) -> None:
        await self._call(lambda generator: generator.prefill(prompt, *images))

    async def complete(self, prompt: Sequence[int], sampling: Sampling, seed: int, *images: str) -> Completion:
        completion = await self._call(lambda generator: generator.complete(prompt, sampling, seed, *images))
        self._router.tokens += len(completion.token_ids)
        return completion

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return await self._call(lambda generator: generator.logprobs(token_ids))

    def finish_response(self) -> None:
        self._release(min(1, self._responses))

    def leave(self, *_: object) -> None:
        """Frees the share of a group that will not be finished."""
        if self._responses:
            self._release(self._responses)

    def _release(self, responses: int) -> None:
        self._responses -= responses
        self._replica.responses -= responses
        self._router.note_change()

    async def _call(self, request: Callable[[Generator], Awaitable[T]]) -> T:
        while True:
            replica = await self._router.changes.until(self._live_replica)
            with suppress(ReplicaLostError), replica.generating():
                return await replica.call(request)

    def _live_replica(self) -> Replica[Generator] | None:
        if self._replica.is_lost and (other := self._router.least_loaded()):
            other.responses += self._responses
            self._replica = other
        return None if self._replica.is_lost else self._replica
