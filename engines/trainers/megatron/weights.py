"""Moves weights between a sharded Megatron model and whole Hugging Face tensors.

Megatron describes, for its checkpoints, which box of which whole tensor each shard is. That description also serves
for loading, weight sync and the optimizer's state, so no code of ours knows how a layout divides a tensor.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica

from reprise.engines.models.hugging_face import fuse, unfuse
from reprise.engines.models.weight_map import Weight, label
from reprise.engines.trainers.ops.collectives import from_all_ranks
from reprise.engines.trainers.worker.engine import Assembly, Weights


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
    """Where a shard lies in its weight."""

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
        # For each weight, the ranks that hold each of its shards. One of them reports it.
        self._holders: dict[str, dict[Place, list[int]]] = defaultdict(dict)
        dense = dist.get_process_group_ranks(parallel_state.get_data_parallel_group(with_context_parallel=True))
        of_experts = dist.get_process_group_ranks(parallel_state.get_expert_data_parallel_group())
        reported = [
            (shard.label, _place(shard), of_experts if shard.description.prepend_axis_num else dense)
            for shard in filter(_is_main_copy, self.shards)
        ]
        for name, place, holders in chain.from_iterable(from_all_ranks(reported)):
            self._holders[name][place] = holders
        if unmatched := sorted(self._holders.keys() ^ {weight.label for weight in weights}):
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

    def _assembly(self, weight: Weight) -> Assembly:
        shards, missing = self._own_data(weight), []
        for place, holders in self._holders[weight.label].items():
            if (source := _source(holders, dist.get_rank())) != dist.get_rank():
                shards[place] = self.shards[0].data.new_empty(place.shape)
                missing.append((shards[place], source))
        return Assembly(missing, lambda: unfuse(weight, _joined(shards)))

    def _shards_for(self, rank: int, weight: Weight) -> list[torch.Tensor]:
        if not (own := self._own_data(weight)):
            return []
        places = self._holders[weight.label].items()
        return [own[place].contiguous() for place, holders in places if _source(holders, rank) == dist.get_rank()]

    def _own_data(self, weight: Weight) -> dict[Place, torch.Tensor]:
        return {_place(shard): shard.data.detach() for shard in self._own.get(weight.label, [])}


def _source(holders: list[int], rank: int) -> int:
    """Where a rank gets a shard from. The data-parallel copies share that work."""
    return rank if rank in holders else holders[rank % len(holders)]


def _joined(shards: dict[Place, torch.Tensor]) -> torch.Tensor:
    first, *others = shards.values()
    if not others:
        return first
    extents = zip(*([axis.stop for axis in place.slices] for place in shards), strict=True)
    whole = first.new_empty([max(ends) for ends in extents])
    for place, values in shards.items():
        whole[place.slices] = values
    return whole


def _is_main_copy(shard: Shard) -> bool:
    return is_main_replica(shard.description.replica_id)


def _place(shard: Shard) -> Place:
    return Place(shard.offset, tuple(shard.data.shape))
