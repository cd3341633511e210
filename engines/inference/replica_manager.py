"""Keeps the wanted number of generator replicas running: starts, watches, replaces and removes them."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass
from itertools import count

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.inference.base import Generator, RemoteGenerator
from reprise.engines.inference.router import Replica, ReplicaLostError, Router
from reprise.engines.system.concurrency import Background, Changes

Launch = Callable[[int, str], AbstractAsyncContextManager[RemoteGenerator]]
"""From a slot's number and a name, to a running generator on that slot's devices."""

FIRST_REPLICA = "generator-1"
_SECONDS_BETWEEN_PINGS = 3


class ReplicaHooks:
    """Called as a replica starts and ends. These defaults suit replicas that start with the right weights."""

    def starting(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def started(self, replica: Replica[Generator]) -> None:
        """Still within `starting`."""

    async def admit(self, replica: Replica[Generator]) -> None:
        """Returns when it may generate, or is lost."""

    async def dismiss(self, replica: Replica[Generator]) -> None:
        """Returns when it may be stopped."""


@dataclass
class Replacements:
    """After how long a silent replica counts as failed, and how many may be replaced in a whole job."""

    silent_seconds: int
    limit: int
    used: int = 0
    one_has_worked: bool = False

    def use(self, name: str, failure: EngineError) -> str:
        """Gives the warning, or raises the error that ends the stage."""
        cause = str(failure).rstrip(".!")
        if not self.one_has_worked or not self.limit:  # if none has ever worked, another would not either
            raise EngineError(f"{name} failed: {cause}.", failure.log)
        if self.used == self.limit:
            problem = f"All {self.limit} replacements are used (`recovery.generator_restarts`)"
            raise EngineError(f"{name} failed: {cause}. {problem}.", failure.log)
        self.used += 1
        return f"{name} failed, and is replaced ({self.used} of {self.limit} times): {cause}."


class ReplicaManager:
    def __init__(
        self,
        launch: Launch,
        hooks: ReplicaHooks,
        rollout: Rollout,
        replacements: Replacements,
        background: Background,
        events: EventLog,
    ) -> None:
        self.router = Router(rollout.concurrency)
        self.replacements = replacements
        self._launch = launch
        self._hooks = hooks
        self._rollout = rollout
        self._background = background
        self._events = events
        self._wanted = 0
        self._slots: set[int] = set()
        self._names = (f"generator-{number}" for number in count(1))
        self._served: set[int] = set()
        # Apart from the router's changes, at each of which the tasks of all replicas would wake.
        self._changes = Changes()

    def scale(self, replicas: int) -> None:
        """Starts replicas, or removes the last ones once they have finished their groups."""
        if replicas == self._wanted and len(self._slots) == replicas:
            return
        self._wanted = replicas
        for slot in sorted(set(range(replicas)) - self._slots):
            self._slots.add(slot)
            self._background.start(self._keep_running(slot))
        self._changes.notify()

    async def wait_for_all(self) -> None:
        """Waits for the recipe's replicas. Those that `reprise scale` added may never find devices."""
        await self._changes.until(lambda: len(self.router.open) >= min(self._wanted, self._rollout.replicas))

    async def _keep_running(self, slot: int) -> None:
        while slot < self._wanted:
            name = next(self._names)
            failure = await self._run(slot, name)
            if not failure or slot >= self._wanted:
                continue
            if slot < self._rollout.replicas or slot in self._served:
                self._events.warning(self.replacements.use(name, failure))
            else:
                self._events.warning(f"{name} could not be added, and the run goes on without it: {failure}")
                await self._changes.until(lambda: slot >= self._wanted)
        self._slots.remove(slot)
        self._served.discard(slot)

    async def _run(self, slot: int, name: str) -> EngineError | None:
        """One replica's life. Gives its failure, if that is how it ended."""
        async with AsyncExitStack() as stack:
            async with self._hooks.starting():
                try:
                    generator = await stack.enter_async_context(self._launch(slot, name))
                except EngineError as error:
                    return error
                replica = Replica(name, self._rollout.size_of(slot), generator, self.router.note_change)
                replica.failure.add_done_callback(lambda _: self._changes.notify())
                stack.callback(self._background.start(self._ping(replica)).cancel)
                stack.callback(self._background.start(self._follow(replica)).cancel)
                await self._hooks.started(replica)
            await self._hooks.admit(replica)
            if not replica.is_lost:
                await self._serve(slot, replica)
            return replica.failure.result() if replica.is_lost else None

    async def _serve(self, slot: int, replica: Replica[Generator]) -> None:
        router = self.router
        router.open.append(replica)
        router.note_change()
        self._changes.notify()
        self._served.add(slot)
        self.replacements.one_has_worked = True
        self._events.progress(f"{replica.name} is ready ({len(router.open)} of {self._wanted} replicas)")
        await self._changes.until(lambda: replica.is_lost or slot >= self._wanted)
        router.open.remove(replica)
        router.note_change()
        await router.changes.until(lambda: replica.is_lost or not replica.sessions)
        if not replica.is_lost:
            await self._hooks.dismiss(replica)
            self._events.progress(f"{replica.name} has been removed")

    async def _follow(self, replica: Replica[RemoteGenerator]) -> None:
        with suppress(ReplicaLostError):
            while True:
                self.router.note_progress(replica, await replica.call(lambda generator: generator.progress()))

    async def _ping(self, replica: Replica[Generator]) -> None:
        seconds = self.replacements.silent_seconds
        with suppress(ReplicaLostError):
            while not replica.is_lost:
                await asyncio.sleep(_SECONDS_BETWEEN_PINGS)
                try:
                    if not replica.is_receiving:
                        await asyncio.wait_for(replica.call(lambda generator: generator.ping()), seconds)
                except asyncio.TimeoutError:
                    if not replica.is_receiving:  # a sync can begin while a ping is on its way
                        problem = f"It gave no sign of life for {seconds} s (`recovery.generator_timeout_seconds`)."
                        replica.fail(EngineError(problem))
