"""The Scorer protocol on any back end: a model that only goes forward, on devices of its own."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import torch
import torch.distributed as dist

from reprise.artifacts.formats.rollouts import from_table
from reprise.engines.system.process_groups import join_group, reach_store
from reprise.engines.system.transfer import Bucket, Rendezvous
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.engine import Weights
from reprise.engines.trainers.forward_backward import ForwardBackward
from reprise.engines.trainers.learner import parts_of
from reprise.engines.trainers.micro_batches import prompt_groups


class RefWorkerRank:
    def __init__(
        self, settings: TrainerSettings, device: torch.device, passes: ForwardBackward, weights: Weights
    ) -> None:
        self._settings = settings
        self._device = device
        self._passes = passes
        self._weights = weights

    def score(self, batch: pa.Table, after_first_update: bool) -> list[float]:
        samples = from_table(batch)
        first = len(parts_of(len(samples), self._settings.train)[0]) if after_first_update else 0
        tokens = sum(len(sample.logprobs) for sample in samples)
        return self._passes.score(
            prompt_groups(samples, range(first, len(samples)), replays=after_first_update), tokens
        ).tolist()

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return self._passes.score_text(token_ids)

    def part_checksums(self, parts: Sequence[str]) -> list[int]:
        return self._weights.part_checksums(parts)

    def join_sync_group(self, rendezvous: Rendezvous) -> None:
        timeout = timedelta(seconds=self._settings.timeout_seconds)
        self._group = join_group(reach_store(rendezvous, timeout), rendezvous, 1 + dist.get_rank(), timeout)

    def receive(self, bucket: Bucket) -> None:
        dtype = getattr(torch, bucket.precision)
        tensors = {name: torch.empty(shape, dtype=dtype, device=self._device) for name, shape in bucket.shapes.items()}
        for tensor in tensors.values():
            dist.broadcast(tensor, 0, self._group)
        arrived = [weight for weight in self._weights.weights if weight.parts.keys() <= tensors.keys()]
        self._weights.take(arrived, tensors.__getitem__)

    def load(self, model: Path) -> None:
        self._weights.load(model)
