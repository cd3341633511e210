"""One rank's side of weight sync, the same in SGLang, vLLM and a reference worker."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from reprise.engines.accelerators.base import Accelerator
from reprise.engines.sync.files import BucketFiles, buckets_in
from reprise.engines.sync.links import BUCKETS_KEY, RECEIVER, CollectiveEnd, join_link
from reprise.engines.sync.plan import Bucket, Link, decode_buckets
from reprise.engines.system.process_groups import reach_store

Arrival = Callable[[], torch.Tensor]
"""Waits for a bucket."""


class WeightReceiver:
    """All ranks of `group` make the same calls. Each fetches a share of the buckets, and broadcasts it to the rest."""

    def __init__(self, group: dist.ProcessGroup, accelerator: Accelerator, timeout_seconds: int) -> None:
        self._group = group
        self._accelerator = accelerator
        self._timeout = timedelta(seconds=timeout_seconds)
        self._files = BucketFiles()
        self._ends: dict[int, CollectiveEnd] = {}

    def join(self, links: Sequence[Link]) -> None:
        """`links` has one for each lane."""
        self._fetchers = [link.route.receiver for link in links]
        store = reach_store(links[self._group.rank() % len(links)].rendezvous, self._timeout)
        self._buckets = decode_buckets(store.get(BUCKETS_KEY))
        for lane, link in enumerate(links):
            if link.route.receiver == self._group.rank():
                store = reach_store(link.rendezvous, self._timeout)
                self._ends[lane] = join_link(link, store, RECEIVER, self._accelerator, self._timeout)

    def buckets(self, folder: Path | None) -> Iterator[dict[str, torch.Tensor]]:
        """The whole model in the trainer's order, from the folder or else from the links."""
        if folder:
            return self._spread(buckets_in(folder), range(self._group.size()), partial(self._read, folder))
        return self._spread(self._buckets, self._fetchers, self._receive)

    def tensors(self, folder: Path | None) -> Iterator[tuple[str, torch.Tensor]]:
        """As an engine's `load_weights` takes them."""
        return (each for bucket in self.buckets(folder) for each in bucket.items())

    def _receive(self, index: int, bucket: Bucket) -> Arrival:
        return self._ends[index % len(self._fetchers)].start_receiving(bucket.size, getattr(torch, bucket.precision))

    def _read(self, folder: Path, index: int, bucket: Bucket) -> Arrival:
        flat = self._files.read(folder, index, bucket, self._accelerator.torch_device)
        return lambda: flat

    def _spread(
        self, buckets: Sequence[Bucket], fetchers: Sequence[int], fetch: Callable[[int, Bucket], Arrival]
    ) -> Iterator[dict[str, torch.Tensor]]:
        """The ranks in `fetchers` take turns. Each fetches its next bucket while the ones before it are loaded."""
        turns = [fetchers[index % len(fetchers)] for index in range(len(buckets))]
        own = (fetch(index, buckets[index]) for index, rank in enumerate(turns) if rank == self._group.rank())
        arrival = next(own, None)
        for bucket, rank in zip(buckets, turns, strict=True):
            if arrival and rank == self._group.rank():
                flat, arrival = arrival(), None
            else:
                dtype = getattr(torch, bucket.precision)
                flat = torch.empty(bucket.size, dtype=dtype, device=self._accelerator.torch_device)
            if self._group.size() > 1:
                dist.broadcast(flat, dist.get_global_rank(self._group, rank), self._group)
            arrival = arrival or next(own, None)
            pieces = flat.split([math.prod(shape) for shape in bucket.shapes.values()])
            yield {name: piece.view(shape) for (name, shape), piece in zip(bucket.shapes.items(), pieces, strict=True)}
