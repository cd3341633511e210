"""The trainer's side of weight sync: gathers a tensor at a time on rank 0, and broadcasts it."""

import math
from datetime import timedelta

import torch
import torch.distributed as dist

from reprise.artifacts.recipe.schema import Precision
from reprise.engines.models.weight_map import Weight
from reprise.engines.trainers.base import Bucket, Rendezvous
from reprise.engines.trainers.megatron.weights import ShardedWeights
from reprise.engines.trainers.rendezvous import host_store, join_as_sender

# The generator holds one bucket beside its model while it receives.
BUCKET_BYTES = 128 << 20


class WeightSender:
    def __init__(self, sharded: ShardedWeights, precision: Precision, timeout: timedelta) -> None:
        self._sharded = sharded
        self._timeout = timeout
        self._buckets = _fill_buckets(sharded.weights, BUCKET_BYTES // getattr(torch, precision).itemsize)
        self.buckets = [
            Bucket({name: shape for weight in bucket for name, shape in weight.parts.items()}, precision)
            for bucket in self._buckets
        ]

    def open_group(self, host: str, receivers: int) -> Rendezvous | None:
        if dist.get_rank() != 0:
            return None
        self._store, self._rendezvous = host_store(host, 1 + receivers, self._timeout)
        return self._rendezvous

    def join_group(self) -> None:
        if dist.get_rank() == 0:
            self._group = join_as_sender(self._store, self._rendezvous.size, dist.get_backend(), self._timeout)

    def send(self, bucket: int) -> None:
        for weight in self._buckets[bucket]:
            for tensor in self._sharded.gather(weight).values():
                dist.broadcast(tensor, src=0, group=self._group)


def _fill_buckets(weights: list[Weight], capacity: int) -> list[list[Weight]]:
    buckets: list[list[Weight]] = []
    room = 0
    for weight in weights:
        size = math.prod(weight.shape)
        if size > room:
            buckets.append([])
            room = capacity
        buckets[-1].append(weight)
        room -= size
    return buckets
