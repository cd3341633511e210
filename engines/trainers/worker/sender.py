"""The trainer's side of weight sync: every rank gathers its own buckets, and sends those of its lane or writes its own.

sync/plan.py explains lanes.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.disk import describe_room
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.batching import in_batches
from reprise.engines.models.checksums import checksum, part_of
from reprise.engines.sync.files import BUCKETS_FILE, BucketFiles
from reprise.engines.sync.links import BUCKETS_KEY, SENDER, CollectiveEnd, join_link
from reprise.engines.sync.plan import Bucket, Link, Route, bucket_bytes, encode_buckets
from reprise.engines.system.process_groups import host_store
from reprise.engines.system.processes import LOOPBACK
from reprise.engines.trainers.base import Sent, TrainerSettings
from reprise.engines.trainers.ops.collectives import from_all_ranks
from reprise.engines.trainers.worker.engine import Weights


class WeightSender:
    """Implements Trainer's methods for weight sync."""

    def __init__(self, sharded: Weights, settings: TrainerSettings) -> None:
        self._sharded = sharded
        self._settings = settings
        self._accelerator = find_accelerator(settings.accelerator)
        self._timeout = timedelta(seconds=settings.sync_timeout_seconds)
        self._dtype = getattr(torch, settings.precision)
        self._files = BucketFiles()
        self._links: dict[str, tuple[Link, dist.Store]] = {}
        self._ends: dict[str, CollectiveEnd] = {}

    def plan_sync(self, lanes: int) -> list[Bucket]:
        ranks, weights, itemsize = dist.get_world_size(), self._sharded.weights, self._dtype.itemsize
        self._lanes = lanes
        # Ranks that are left over gather nothing, so that each bucket is gathered within its lane.
        self._gatherers = ranks - ranks % lanes
        capacity = bucket_bytes(itemsize * sum(weight.size for weight in weights), ranks, self._accelerator)
        self._batches = in_batches(weights, lambda weight: itemsize * weight.size, capacity)
        buckets = [
            Bucket({name: shape for weight in batch for name, shape in weight.parts.items()}, self._settings.precision)
            for batch in self._batches
        ]
        self._sizes, self._description = [bucket.size for bucket in buckets], encode_buckets(buckets)
        if lanes < ranks:
            members = [list(range(lane, ranks, lanes)) for lane in range(lanes)]
            self._lane, _ = dist.new_subgroups_by_enumeration(
                members, timedelta(seconds=self._settings.timeout_seconds)
            )
        return [] if dist.get_rank() else buckets

    def open_sync_links(self, routes: Mapping[str, Sequence[Route]], hosts: Sequence[str]) -> dict[str, list[Link]]:
        rank = dist.get_rank()
        own = {name: route for name, by_lane in routes.items() if (route := by_lane[rank % self._lanes]).sender == rank}
        for receiver, route in own.items():
            host, backend = hosts[rank], self._accelerator.collective_backend
            if route.shares_device:
                host, backend = LOOPBACK, "gloo"
            store, rendezvous = host_store(host, 2, backend, self._timeout)
            store.set(BUCKETS_KEY, self._description)
            self._links[receiver] = Link(route, rendezvous), store
        by_rank = from_all_ranks({receiver: self._links[receiver][0] for receiver in own})
        return {
            name: [by_rank[route.sender][name] for route in by_lane] for name, by_lane in routes.items() if not rank
        }

    def join_sync_links(self, receivers: Sequence[str]) -> dict[str, str]:
        failures = {}
        for receiver in filter(self._links.__contains__, receivers):
            try:
                self._ends[receiver] = join_link(*self._links[receiver], SENDER, self._accelerator, self._timeout)
            except RuntimeError as error:
                failures[receiver] = _first_line(error)
        return _of_all_ranks(failures)

    def close_sync_links(self, receiver: str) -> None:
        self._links.pop(receiver, None)
        if end := self._ends.pop(receiver, None):
            end.close()

    def send_weights(self, receivers: Sequence[str], checked: Sequence[str]) -> Sent:
        """A bucket is under way while the next is gathered."""
        sums, failures = dict.fromkeys(checked, 0), dict[str, str]()
        under_way: dict[str, Callable[[], object]] = {}
        for flat in self._buckets_of_lane(sums):
            _finish(under_way, failures)
            # Without this meeting, a rank that waits for a frozen receiver would make another blame a sound one.
            receivers = self._without_failed(receivers, failures)
            for receiver in filter(self._ends.__contains__, receivers if flat is not None else ()):
                try:
                    under_way[receiver] = self._ends[receiver].start_sending(flat)
                except RuntimeError as error:
                    failures[receiver] = _first_line(error)
        _finish(under_way, failures)
        return Sent(_summed(sums), _of_all_ranks(failures))

    def write_weights(self, folder: Path, whole: bool, checked: Sequence[str]) -> Sent:
        sums, problem = dict.fromkeys(checked, 0), None
        for first, flat in self._gather_rounds(sums):
            if flat is None or problem:  # the other ranks need this one's shards whatever happens here
                continue
            try:
                folder.mkdir(parents=True, exist_ok=True)
                if not (index := first + dist.get_rank()):
                    (folder / BUCKETS_FILE).write_bytes(self._description)
                self._files.write(folder, index, flat, whole, keeps=not self._settings.colocated)
            except OSError as error:
                problem = f"{error.strerror}. {describe_room(folder, sum(self._sizes) * self._dtype.itemsize)}"
        if problem := next(filter(None, from_all_ranks(problem)), None):
            raise EngineError(f"The weights could not be written for the generators: {problem}")
        return Sent(_summed(sums), {})

    def _gather_rounds(self, sums: dict[str, int]) -> Iterator[tuple[int, torch.Tensor | None]]:
        """In a round, rank `r` gathers the bucket `first + r`. Gives `first`, and this rank's bucket if it has one."""
        for first in range(0, len(self._batches), self._gatherers):
            yield first, self._gather(first, sums)

    def _gather(self, first: int, sums: dict[str, int]) -> torch.Tensor | None:
        tensors = self._sharded.gather(dict(enumerate(self._batches[first : first + self._gatherers])))
        for name, tensor in tensors.items():
            if (part := part_of(name)) in sums:
                sums[part] += checksum(tensor)
        return flattened(tensors.values()) if tensors else None

    def _buckets_of_lane(self, sums: dict[str, int]) -> Iterator[torch.Tensor | None]:
        """All lanes take equally many turns, so the last may have no bucket."""
        rank = dist.get_rank()
        for first, own in self._gather_rounds(sums):
            for turn in range(0, min(self._gatherers, len(self._batches) - first), self._lanes):
                gatherer, flat = turn + rank % self._lanes, own
                if first + gatherer >= len(self._batches):
                    flat = None
                elif self._lanes < dist.get_world_size():
                    if gatherer != rank:
                        size = self._sizes[first + gatherer]
                        flat = torch.empty(size, dtype=self._dtype, device=self._accelerator.torch_device)
                    dist.broadcast(flat, gatherer, self._lane)
                yield flat
            del own  # before the next is gathered

    def _without_failed(self, receivers: Sequence[str], failures: Mapping[str, str]) -> list[str]:
        """Leaves out those that have failed on any rank."""
        if not receivers:
            return []
        failed = torch.tensor([float(each in failures) for each in receivers], device=self._accelerator.torch_device)
        dist.all_reduce(failed)
        return [receiver for receiver, count in zip(receivers, failed.tolist(), strict=True) if not count]


def flattened(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _finish(under_way: dict[str, Callable[[], object]], failures: dict[str, str]) -> None:
    while under_way:
        receiver, finish = under_way.popitem()
        try:
            finish()
        except RuntimeError as error:
            failures[receiver] = _first_line(error)


def _summed(sums: Mapping[str, int]) -> dict[str, int]:
    total = Counter(dict.fromkeys(sums, 0))
    for own in from_all_ranks({part: value for part, value in sums.items() if value}):
        total.update(own)
    return dict(total)


def _of_all_ranks(failures: dict[str, str]) -> dict[str, str]:
    return {receiver: reason for own in from_all_ranks(failures) for receiver, reason in own.items()}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
