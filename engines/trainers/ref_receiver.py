"""Lets a scorer take the trainer's weights as a generator does."""

from collections.abc import Sequence
from pathlib import Path

from reprise.engines.system.transfer import Bucket, Rendezvous
from reprise.engines.trainers.base import Ranks


class RefReceiver:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return await self._ranks.call("logprobs", token_ids)

    async def part_checksums(self, parts: Sequence[str]) -> list[int]:
        return await self._ranks.call("part_checksums", parts)

    async def join_sync_group(self, rendezvous: Rendezvous) -> None:
        await self._ranks.call("join_sync_group", rendezvous)

    async def begin_update(self) -> None:
        """It does one call at a time, and keeps no cache."""

    async def receive(self, bucket: Bucket, version: int) -> None:
        await self._ranks.call("receive", bucket)

    async def load(self, model: Path, version: int) -> None:
        await self._ranks.call("load", model)

    async def end_update(self) -> None:
        pass
