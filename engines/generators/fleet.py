"""Keeps the wanted number of generator replicas running: starts, watches, replaces and removes them."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from itertools import count

from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import EventLog
from reprise.artifacts.recipe.schema import Recovery, Rollout
from reprise.engines.concurrency import Background
from reprise.engines.generators.base import Generator
from reprise.engines.generators.replica import Replica, ReplicaLostError
from reprise.engines.generators.seats import Seating

Launch = Callable[[int, str], AbstractAsyncContextManager[Generator]]
"""From a slot's number and a name, to a running generator on that slot's devices."""

_SECONDS_BETWEEN_PINGS = 3


class Door:
    """What a replica passes on its way in and out. This one is for those that start with the right weights."""

    def starting(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def started(self, replica: Replica[Generator]) -> None:
        """Still within `starting`."""

    async def welcome(self, replica: Replica[Generator]) -> None:
        """Returns when it may generate, or is lost."""

    async def dismiss(self, replica: Replica[Generator]) -> None:
        """Returns when it may be stopped."""


class Fleet:
    def __init__(
        self, launch: Launch, door: Door, rollout: Rollout, recovery: Recovery, background: Background, events: EventLog
    ) -> None:
        self.seating = Seating(rollout.concurrency)
        self.replaced = 0
        self._launch = launch
        self._door = door
        self._rollout = rollout
        self._recovery = recovery
        self._background = background
        self._events = events
        self._wanted = 0
        self._slots: set[int] = set()
        self._names = (f"generator-{number}" for number in count(1))
        self._has_served = False

    def scale(self, replicas: int) -> None:
        """The last ones go, once they have finished their groups."""
        self._wanted = replicas
        for slot in sorted(set(range(replicas)) - self._slots):
            self._slots.add(slot)
            self._background.start(self._keep(slot))
        self.seating.note_change()

    async def wait_for_all(self) -> None:
        await self.seating.changes.until(lambda: len(self.seating.open) >= self._wanted)

    async def _keep(self, slot: int) -> None:
        while slot < self._wanted:
            name = next(self._names)
            if failure := await self._run(slot, name):
                self._count(name, failure)
        self._slots.remove(slot)

    async def _run(self, slot: int, name: str) -> EngineError | None:
        """One replica's life. Gives its failure, if that is how it ended."""
        async with AsyncExitStack() as stack:
            async with self._door.starting():
                try:
                    generator = await stack.enter_async_context(self._launch(slot, name))
                except EngineError as error:
                    return error
                replica = Replica(name, self._rollout.size_of(slot), generator, self.seating.note_change)
                stack.callback(self._background.start(self._ping(replica)).cancel)
                await self._door.started(replica)
            await self._door.welcome(replica)
            if not replica.is_lost:
                await self._serve(slot, replica)
            return replica.failure.result() if replica.is_lost else None

    async def _serve(self, slot: int, replica: Replica[Generator]) -> None:
        seating = self.seating
        seating.open.append(replica)
        seating.note_change()
        self._has_served = True
        self._events.progress(f"{replica.name} is ready, with {len(seating.open)} of {self._wanted} at work")
        await seating.changes.until(lambda: replica.is_lost or slot >= self._wanted)
        seating.open.remove(replica)
        seating.note_change()
        await seating.changes.until(lambda: replica.is_lost or not replica.answers)
        if not replica.is_lost:
            await self._door.dismiss(replica)
            self._events.progress(f"{replica.name} has been removed")

    async def _ping(self, replica: Replica[Generator]) -> None:
        seconds = self._recovery.generator_timeout_seconds
        try:
            with suppress(ReplicaLostError):
                while True:
                    await asyncio.sleep(_SECONDS_BETWEEN_PINGS)
                    await asyncio.wait_for(replica.call(lambda generator: generator.ping()), seconds)
        except asyncio.TimeoutError:
            problem = f"It gave no sign of life for {seconds} s (`recovery.generator_timeout_seconds`)."
            replica.fail(EngineError(problem))

    def _count(self, name: str, failure: EngineError) -> None:
        limit, cause = self._recovery.generator_restarts, str(failure).rstrip(".")
        if not self._has_served or not limit:  # if none has ever worked, another would not either
            raise EngineError(f"{name} failed: {cause}.", failure.log)
        if self.replaced == limit:
            raise EngineError(
                f"{name} failed: {cause}. All {limit} replacements are used (`recovery.generator_restarts`).",
                failure.log,
            )
        self.replaced += 1
        self._events.warning(f"{name} failed, and is replaced ({self.replaced} of {limit} times): {cause}.")
