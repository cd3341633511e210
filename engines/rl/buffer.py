"""Batches that are being generated or wait to be trained, with a bound on their age."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from reprise.artifacts.rollouts import Sample


class Buffer:
    """Step n trains version n - 1. Its batch starts once the generator is at most `max_staleness` behind that."""

    def __init__(
        self, sample: Callable[[int], Coroutine[Any, Any, list[Sample]]], steps: range, max_staleness: int
    ) -> None:
        self._sample = sample
        self._unstarted = steps
        self._max_staleness = max_staleness
        self._batches: dict[int, asyncio.Task[list[Sample]]] = {}

    def admit(self, generator_version: int) -> None:
        while self._unstarted and self._unstarted[0] - 1 - generator_version <= self._max_staleness:
            step, self._unstarted = self._unstarted[0], self._unstarted[1:]
            self._batches[step] = asyncio.create_task(self._sample(step))

    async def wait_for(self, step: int) -> None:
        """Returns when the step's batch is whole, or at once if it has not started."""
        if step in self._batches:
            await self._batches[step]

    async def take(self, step: int) -> list[Sample]:
        return await self._batches.pop(step)
