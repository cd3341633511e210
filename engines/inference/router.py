"""Routes each group of responses to the least loaded replica, and to another if that one is lost.

A whole group stays on one replica, so that its responses share the prompt in that replica's prefix cache.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Generic, TypeVar

from reprise.artifacts.errors import EngineError
from reprise.engines.inference.base import Generator, Progress, Receiver
from reprise.engines.models.flops import Work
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
        self.sessions = 0
        """Its groups, with those that are only being graded."""
        self.is_receiving = False
        """While it takes weights, it answers no ping. If it hangs, the trainer's deadline or the request's finds it."""
        self.failure: asyncio.Future[EngineError] = asyncio.get_running_loop().create_future()
        self._on_change = on_change
        self._has_requests = False
        self._paused = False

    @property
    def is_lost(self) -> bool:
        return self.failure.done()

    @property
    def is_generating(self) -> bool:
        return self._has_requests and not self._paused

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

    def note_requests(self, has_requests: bool) -> None:
        self._has_requests = has_requests
        self._on_change()


class Router:
    def __init__(self, concurrency: int) -> None:
        self.changes = Changes()
        self.open: list[Replica[Generator]] = []
        """The replicas that take new groups."""
        self.tokens = 0
        """How many have been generated."""
        self.work = Work()
        self.sessions: dict[int, RoutedSession] = {}
        self._numbers = count()
        self._concurrency = concurrency
        self._busy_share = self._busy_seconds = 0.0
        self._counted = time.monotonic()

    async def open_session(self, responses: int) -> "RoutedSession":
        """Waits until a replica has room for that many responses (`rollout.concurrency`)."""
        replica = await self.changes.until(lambda: self.least_loaded(responses))
        return RoutedSession(self, next(self._numbers), replica, responses)

    def least_loaded(self, room_for: int | None = None) -> Replica[Generator] | None:
        def has_room(replica: Replica[Generator]) -> bool:
            return room_for is None or not replica.responses or replica.responses + room_for <= self._concurrency

        candidates = [each for each in self.open if not each.is_lost and has_room(each)]
        return min(candidates, key=lambda each: (each.responses / each.size, -each.size), default=None)

    def busy_seconds(self) -> float:
        """The time spent generating so far, averaged over the devices."""
        return self._busy_seconds + self._busy_share * (time.monotonic() - self._counted)

    def note_progress(self, replica: Replica[Generator], progress: Progress) -> None:
        self.tokens += progress.tokens
        self.work += progress.work
        for number in progress.finished:
            if (session := self.sessions.get(number)) and session.replica is replica:
                session.finish_response()
        replica.note_requests(progress.is_generating)

    def note_change(self) -> None:
        self._busy_seconds, self._counted = self.busy_seconds(), time.monotonic()
        devices = sum(each.size for each in self.open)
        self._busy_share = sum(each.size for each in self.open if each.is_generating) / max(1, devices)
        self.changes.notify()


class RoutedSession:
    """One group's share of a replica."""

    def __init__(self, router: Router, number: int, replica: Replica[Generator], responses: int) -> None:
        self.number = number
        self._router = router
        self._size = responses
        self._join(replica)
        router.sessions[number] = self

    async def finish_with(self, work: Callable[[Generator], Awaitable[T]]) -> T:
        """Does the group's work, and leaves. What a lost replica had begun starts again on another."""
        try:
            while True:
                replica = await self._router.changes.until(self._live_replica)
                with suppress(ReplicaLostError):
                    return await replica.call(work)
        finally:
            self.leave()

    def finish_response(self) -> None:
        self._responses -= 1
        self.replica.responses -= 1

    def leave(self, *_: object) -> None:
        """Frees what is left of its share."""
        if self._router.sessions.pop(self.number, None):
            self.replica.responses -= self._responses
            self.replica.sessions -= 1
            self._router.note_change()

    def _join(self, replica: Replica[Generator]) -> None:
        self.replica, self._responses = replica, self._size
        replica.responses += self._size
        replica.sessions += 1

    def _live_replica(self) -> Replica[Generator] | None:
        if self.replica.is_lost and (other := self._router.least_loaded()):
            self._join(other)
        return None if self.replica.is_lost else self.replica
