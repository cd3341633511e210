"""Lets a rank play the driver for itself, without Ray."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from reprise.artifacts.formats.rollouts import Sample
from reprise.engines.rollout.groups import Group, in_groups
from reprise.engines.system.processes import LOOPBACK
from reprise.engines.trainers.ops.collectives import from_all_ranks


def held_groups(samples: Sequence[Sample]) -> list[Group]:
    """Groups whose samples are in this process, and in no object store."""
    return in_groups(samples, lambda table: lambda: table)


class OwnRank:
    """As much of `Ranks` as a step and a weight sync need. All ranks are on this host, and make the same calls."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self.size = dist.get_world_size()
        self.hosts = [LOOPBACK] * self.size
        self.data_ranks = from_all_ranks(worker.data_rank())

    async def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return (await self._on_all(method, *arguments))[0]

    async def call_each(self, method: Callable[..., Any], shares: Sequence[Any], *arguments: Any) -> list[Any]:
        own = shares[self._worker.data_rank().copy]
        results = zip(self.data_ranks, await self._on_all(method, own, *arguments), strict=True)
        return [result for _, result in sorted((rank.copy, result) for rank, result in results if rank.reports)]

    async def _on_all(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        return await self._run(lambda: from_all_ranks(getattr(self._worker, method.__name__)(*arguments)))

    async def _run(self, work: Callable[[], list[Any]]) -> list[Any]:
        return work()
