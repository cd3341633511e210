"""Brings the generator to the trainer's weights, over a collective. No tensor passes through the driver."""

import asyncio
from collections.abc import Sequence

from reprise.artifacts.checkpoints import Probe
from reprise.artifacts.recipe.schema import Precision
from reprise.engines.generators.base import Generator
from reprise.engines.models.probes import require_agreement
from reprise.engines.trainers.base import Bucket, Ranks, Rendezvous


class WeightSync:
    def __init__(self, ranks: Ranks, generator: Generator, probe_ids: Sequence[int], precision: Precision) -> None:
        self._ranks = ranks
        self._generator = generator
        self._probe_ids = list(probe_ids)
        self._precision = precision
        self._buckets: list[Bucket] = []

    async def connect(self) -> None:
        rendezvous: Rendezvous = await self._ranks.call("open_sync_group", self._ranks.host, 1)
        await asyncio.gather(self._ranks.call("join_sync_group"), self._generator.join_sync_group(rendezvous))
        self._buckets = await self._ranks.call("buckets")

    async def push(self, version: int) -> None:
        await self._generator.begin_update()
        for index, bucket in enumerate(self._buckets):
            await asyncio.gather(self._ranks.call("send", index), self._generator.receive(bucket, version))
        await self._generator.end_update()

    async def prove(self) -> Probe:
        """Raises unless both sides score the probe alike."""
        trainers, generators = await asyncio.gather(
            self._ranks.call("logprobs", self._probe_ids), self._generator.logprobs(self._probe_ids)
        )
        probe = Probe(token_ids=self._probe_ids, logprobs=trainers)
        require_agreement(probe, generators, self._precision, "The generator")
        return probe
