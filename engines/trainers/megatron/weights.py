"""Moves weights between a sharded model and whole Hugging Face tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import is_main_replica

from reprise.engines.models.fusing import fuse, unfuse
from reprise.engines.models.weight_map import Weight
from reprise.engines.trainers.collectives import from_all_ranks
from reprise.engines.trainers.engine import Weights
from reprise.engines.trainers.megatron.shards import Shard, model_shards


class Place(NamedTuple):
    rank: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))


class ShardedWeights(Weights):
    def __init__(self, policy: torch.nn.Module, weights: list[Weight]) -> None:
        self.weights = weights
        self.shards = model_shards(policy)
        self._own: dict[str, list[Shard]] = defaultdict(list)
        for shard in self.shards:
            self._own[shard.label].append(shard)
        # For each weight, the one copy of each of its shards that counts.
        self._sources: dict[str, list[Place]] = defaultdict(list)
        for entries in from_all_ranks([(shard.label, _place(shard)) for shard in filter(_counts, self.shards)]):
            for label, place in entries:
                self._sources[label].append(place)
        if unmatched := sorted(self._sources.keys() ^ {weight.label for weight in weights}):
            raise RuntimeError(f"The weight map and Megatron's model disagree about {unmatched[0]}.")

    @torch.no_grad()
    def take(self, weights: Iterable[Weight], read: Callable[[str], torch.Tensor]) -> None:
        for weight in weights:
            if shards := self._own.get(weight.label):
                whole = fuse(weight, read)
                for shard in shards:
                    # A shard of a padded vocabulary reaches past the end of the stored tensor.
                    real = whole[_place(shard).slices]
                    shard.data[: len(real)] = real
                    shard.data[len(real) :] = 0

    @torch.no_grad()
    def gather(self, weight: Weight) -> dict[str, torch.Tensor]:
        own = {_place(shard): shard.data for shard in self._own.get(weight.label, [])}
        places = self._sources[weight.label]
        if dist.get_rank() != 0:
            for place in places:
                if place in own:
                    dist.send(own[place].contiguous(), dst=0)
            return {}
        extents = zip(*([axis.stop for axis in place.slices] for place in places), strict=True)
        whole = self.shards[0].data.new_empty([max(ends) for ends in extents])
        for place in places:
            if place not in own:
                own[place] = whole.new_empty(place.shape)
                dist.recv(own[place], src=place.rank)
            whole[place.slices] = own[place]
        return unfuse(weight, whole)


def _counts(shard: Shard) -> bool:
    return is_main_replica(shard.description.replica_id)


def _place(shard: Shard) -> Place:
    return Place(dist.get_rank(), shard.offset, tuple(shard.data.shape))
