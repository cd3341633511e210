"""Which trainer rank sends which weights to which rank of a receiver. Needs no torch."""

from __future__ import annotations

import json
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, NamedTuple

from reprise.engines.system.transfer import Rendezvous

if TYPE_CHECKING:
    from reprise.artifacts.recipe.schema import Precision
    from reprise.engines.accelerators.base import Accelerator

_FEWEST_BUCKETS_OF_A_RANK = 4


def bucket_bytes(model_bytes: int, ranks: int, accelerator: Accelerator) -> int:
    """A small model gets small buckets, so that the trainer's ranks have similar shares."""
    return min(accelerator.sync_bucket_bytes, math.ceil(model_bytes / ranks / _FEWEST_BUCKETS_OF_A_RANK))


@dataclass(frozen=True)
class Bucket:
    """Hugging Face tensors that travel as one flat tensor, in this order."""

    shapes: dict[str, tuple[int, ...]]
    precision: Precision

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def encode_buckets(buckets: Sequence[Bucket]) -> bytes:
    return zlib.compress(json.dumps([(each.shapes, each.precision) for each in buckets]).encode())


def decode_buckets(encoded: bytes) -> list[Bucket]:
    return [
        Bucket({name: tuple(shape) for name, shape in shapes.items()}, precision)
        for shapes, precision in json.loads(zlib.decompress(encoded))
    ]


class Route(NamedTuple):
    """The two ranks between which the buckets of one lane go to one receiver."""

    sender: int
    receiver: int
    shares_device: bool = False


class Link(NamedTuple):
    """A route, and where its two ranks meet."""

    route: Route
    rendezvous: Rendezvous


def encode_links(links: Sequence[Link]) -> str:
    return json.dumps([(link.route, astuple(link.rendezvous)) for link in links])


def decode_links(encoded: str) -> list[Link]:
    return [Link(Route(*route), Rendezvous(*rendezvous)) for route, rendezvous in json.loads(encoded)]


class Lanes:
    """Divides the sending among the trainer's ranks.

    Bucket `b` and trainer rank `r` belong to the lanes `b % count` and `r % count`. The ranks of a lane all get its
    buckets, and each receiver takes them from one of those ranks. So a rank sends one lane of the model to a few
    receivers, and how many depends on the ratio of receivers to ranks, not on the size of the cluster.
    """

    def __init__(self, ranks: int, sizes: Sequence[int], replicas: int = 1, colocated: bool = False) -> None:
        """`sizes` are the numbers of ranks that a replica can have, and `replicas` is how many are expected."""
        # Enough that no rank of either side is without a link. A colocated rank can reach only its own device.
        self.count = min(sizes) if colocated else min(ranks, max(*sizes, ranks // max(1, replicas)))
        self.colocated = colocated
        self.ranks_under: dict[str, Sequence[int]] = {}
        """For each colocated replica, the consecutive trainer ranks on its devices."""
        self._ranks = ranks
        self._routes: dict[str, list[Route]] = {}
        self._load = Counter[int]()

    def assign(self, receiver: str, size: int) -> list[Route]:
        """A new receiver's route in each lane."""
        if under := self.ranks_under.pop(receiver, None):
            routes = [Route(sender, rank, shares_device=True) for rank, sender in enumerate(under[: self.count])]
            routes.sort(key=lambda route: route.sender % self.count)
        else:
            routes = [Route(self._least_loaded(lane), lane % size) for lane in range(self.count)]
        self._routes[receiver] = routes
        self._load.update(route.sender for route in routes)
        return routes

    def release(self, receiver: str) -> None:
        self._load.subtract(route.sender for route in self._routes.pop(receiver, ()))

    def _least_loaded(self, lane: int) -> int:
        return min(range(lane, self._ranks, self.count), key=self._load.__getitem__)
