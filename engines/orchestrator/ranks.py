"""How the driver calls the ranks of a trainer or a reference worker: `await ranks.call(Trainer.load, folder)`.

A call names its method by the method itself, so that the type checker sees the arguments and the result.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, Generic, ParamSpec, Protocol, TypeVar

from reprise.engines.sync.plan import Link
from reprise.engines.system.stored import Stored
from reprise.engines.trainers.base import RefWorker
from reprise.engines.trainers.shares import DataRank

WorkerT = TypeVar("WorkerT", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")
ShareT = TypeVar("ShareT")


@dataclass(frozen=True)
class Started(Generic[T]):
    """A call whose results stay in the object store."""

    results: list[Stored[T]]
    """One for each data-parallel copy of the model."""
    ended: Awaitable[object]
    """Raises EngineError if the call failed on any rank."""


class Ranks(Protocol[WorkerT]):
    """All ranks of one model, like a worker group in verl. `RayRanks` in jobs/actors.py implements it."""

    hosts: list[str]
    """Each rank's address."""
    size: int
    data_ranks: list[DataRank]

    async def call(self, method: Callable[Concatenate[WorkerT, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a method on every rank, and gives rank 0's result."""

    async def call_each(
        self,
        method: Callable[Concatenate[WorkerT, ShareT, P], T],
        shares: Sequence[ShareT],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        """Calls a method on every rank, with the share of its data-parallel copy. Gives each copy's result."""

    def start_each(
        self,
        method: Callable[Concatenate[WorkerT, ShareT, P], T],
        shares: Sequence[ShareT],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Started[T]:
        """Starts such a call, for results that other processes are to fetch."""


class RefReceiver:
    """Lets a reference worker take the trainer's weights as a generator does, so that it can be the old policy."""

    def __init__(self, ranks: Ranks[RefWorker]) -> None:
        self._ranks = ranks

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return await self._ranks.call(RefWorker.logprobs, token_ids)

    async def part_checksums(self, parts: Sequence[str]) -> list[int]:
        return await self._ranks.call(RefWorker.part_checksums, parts)

    async def join_sync(self, links: Sequence[Link]) -> None:
        await self._ranks.call(RefWorker.join_sync, links)

    async def begin_update(self) -> None:
        """It does one call at a time, and keeps no cache."""

    async def receive(self, version: int, folder: Path | None) -> None:
        await self._ranks.call(RefWorker.receive, folder)

    async def end_update(self) -> None:
        pass
