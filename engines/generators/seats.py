"""Gives each group of answers to one replica, for its prefix cache, and moves it if that replica is lost."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from reprise.engines.concurrency import Changes
from reprise.engines.generators.base import Completion, Generator, Sampling
from reprise.engines.generators.replica import Replica, ReplicaLostError

T = TypeVar("T")


class Seating:
    def __init__(self, concurrency: int) -> None:
        self.changes = Changes()
        self.open: list[Replica[Generator]] = []
        """The replicas that take new groups."""
        self.tokens = 0
        """All that have been generated."""
        self._concurrency = concurrency
        self._busy_share = self._busy_seconds = 0.0
        self._counted = time.monotonic()

    async def seat(self, answers: int) -> "Seat":
        """Waits for room."""
        return Seat(self, await self.changes.until(lambda: self.least_loaded(answers)), answers)

    def least_loaded(self, room_for: int | None = None) -> Replica[Generator] | None:
        def has_room(replica: Replica[Generator]) -> bool:
            return room_for is None or not replica.answers or replica.answers + room_for <= self._concurrency

        candidates = [each for each in self.open if not each.is_lost and has_room(each)]
        return min(candidates, key=lambda each: (each.answers / each.size, -each.size), default=None)

    def busy_seconds(self) -> float:
        """So far, and averaged over the devices."""
        return self._busy_seconds + self._busy_share * (time.monotonic() - self._counted)

    def note_change(self) -> None:
        self._busy_seconds, self._counted = self.busy_seconds(), time.monotonic()
        devices = sum(each.size for each in self.open)
        self._busy_share = sum(each.size for each in self.open if each.is_generating) / max(1, devices)
        self.changes.notify()


class Seat:
    """A group's place. Its calls do not fail: what a lost replica had begun is begun again on another."""

    def __init__(self, seating: Seating, replica: Replica[Generator], answers: int) -> None:
        self._seating = seating
        self._replica = replica
        self._answers = answers
        replica.answers += answers

    async def prefill(self, prompt: Sequence[int], *images: str) -> None:
        await self._call(lambda generator: generator.prefill(prompt, *images))

    async def complete(self, prompt: Sequence[int], sampling: Sampling, seed: int, *images: str) -> Completion:
        completion = await self._call(lambda generator: generator.complete(prompt, sampling, seed, *images))
        self._seating.tokens += len(completion.token_ids)
        return completion

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return await self._call(lambda generator: generator.logprobs(token_ids))

    def finish_answer(self) -> None:
        self._give_up(min(1, self._answers))

    def leave(self, *_: object) -> None:
        """For a group that will not be finished."""
        if self._answers:
            self._give_up(self._answers)

    def _give_up(self, answers: int) -> None:
        self._answers -= answers
        self._replica.answers -= answers
        self._seating.note_change()

    async def _call(self, request: Callable[[Generator], Awaitable[T]]) -> T:
        while True:
            replica = await self._seating.changes.until(self._sound_replica)
            with suppress(ReplicaLostError), replica.generating():
                return await replica.call(request)

    def _sound_replica(self) -> Replica[Generator] | None:
        if self._replica.is_lost and (other := self._seating.least_loaded()):
            other.answers += self._answers
            self._replica = other
        return None if self._replica.is_lost else self._replica
