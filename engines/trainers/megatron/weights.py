"""Moves weights between a sharded Megatron model and whole Hugging Face tensors.

Megatron describes, for its checkpoints, which box of which whole tensor each shard is. That description also serves
for loading, weight sync and the optimizer's state, so no code of ours knows how a layout divides a tensor.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica

from reprise.engines.models.hugging_face import fuse, unfuse
from reprise.engines.models.weight_map import Weight, label
from reprise.engines.trainers.ops.collectives import from_all_ranks
from reprise.engines.trainers.worker.engine import Weights


@dataclass(frozen=True)
class Shard:
    parameter: torch.nn.Parameter
    """The shard is a run of consecutive elements of this parameter."""
    description: ShardedTensor

    @property
    def data(self) -> torch.Tensor:
        return self.description.data

    @property
    def label(self) -> str:
        stacked = self.description.prepend_axis_num
        return label(self.description.key, self.description.global_offset[0] if stacked else None)

    @property
    def offset(self) -> tuple[int, ...]:
        """Within its own weight, not within a stack of experts."""
        return tuple(self.description.global_offset[self.description.prepend_axis_num :])

    def stored(self) -> ShardedTensor:
        return self._box(self.description.key, self.data, (0,) * self.data.dim(), self.description.replica_id)

    def stored_range(self, prefix: str, values: torch.Tensor, start: int) -> Iterator[ShardedTensor]:
        """`values` belong to the flattened parameter from `start` on, and no other data-parallel rank has them."""
        start -= self.data.storage_offset() - self.parameter.storage_offset()
        replica = (*self.description.replica_id[:-1], 0)
        first, end = max(0, start), min(self.data.numel(), start + len(values))
        for begin, offset, shape in _boxes(first, end, tuple(self.data.shape)):
            piece = values[begin - start :][: torch.Size(shape).numel()].view(shape)
            yield self._box(prefix + self.description.key, piece, offset, replica)

    def _box(self, key: str, data: torch.Tensor, offset: tuple[int, ...], replica: object) -> ShardedTensor:
        whole, stacked = self.description, self.description.prepend_axis_num
        data = data.detach()[(None,) * stacked]
        offsets = zip(whole.global_offset, (0,) * stacked + offset, strict=True)
        return replace(
            whole,
            key=key,
            data=data,
            dtype=data.dtype,
            local_shape=tuple(data.shape),
            global_offset=tuple(outer + inner for outer, inner in offsets),
            axis_fragmentations=None,  # on no regular grid
            prepend_axis_num=0,
            replica_id=replica,
        )


def _boxes(start: int, end: int, shape: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    """A range of a flattened vector or matrix as boxes: the first element, the offset and the shape of each."""
    if len(shape) == 1 and start < end:
        yield start, (start,), (end - start,)
    while len(shape) == 2 and start < end:
        row, column = divmod(start, shape[1])
        whole_rows = 0 if column else (end - start) // shape[1]
        size = (whole_rows, shape[1]) if whole_rows else (1, min(end - start, shape[1] - column))
        yield start, (row, column), size
        start += size[0] * size[1]


@torch.no_grad()
def _model_shards(policy: torch.nn.Module) -> list[Shard]:
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    shards = []
    for entry in nested_values(policy.sharded_state_dict(metadata={"dp_cp_group": group})):
        pieces = nested_values([entry.build()]) if isinstance(entry, ShardedTensorFactory) else [entry]
        shards += [Shard(entry.data, piece) for piece in pieces if isinstance(piece, ShardedTensor)]
    return shards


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
        self.shards = _model_shards(policy)
        self._own: dict[str, list[Shard]] = defaultdict(list)
        for shard in self.shards:
            self._own[shard.label].append(shard)
        # For each weight, the one copy of each of its shards that counts.
        self._sources: dict[str, list[Place]] = defaultdict(list)
        for entries in from_all_ranks([(shard.label, _place(shard)) for shard in filter(_is_main_copy, self.shards)]):
            for name, place in entries:
                self._sources[name].append(place)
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


def _is_main_copy(shard: Shard) -> bool:
    return is_main_replica(shard.description.replica_id)


def _place(shard: Shard) -> Place:
    return Place(dist.get_rank(), shard.offset, tuple(shard.data.shape))
