"""Moves weights between a sharded model and whole Hugging Face tensors.

Megatron describes each shard's place for its checkpoints. That description serves here too, so no code
of ours knows how a layout divides a tensor.
"""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories, is_main_replica
from safetensors import safe_open

from reprise.artifacts.model_files import weight_files
from reprise.engines.models.fusing import fuse, unfuse
from reprise.engines.models.weight_map import Weight


class Place(NamedTuple):
    rank: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))


def sharded_state(policy: torch.nn.Module) -> dict[str, object]:
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return policy.sharded_state_dict(metadata={"dp_cp_group": group})


class ShardedWeights:
    """Every rank makes the same calls, in the same order."""

    def __init__(self, policy: torch.nn.Module, weights: list[Weight]) -> None:
        self._weights = weights
        self._example = next(policy.parameters())
        with torch.no_grad():
            state = sharded_state(policy)
            apply_factories(state)
        self._shards: dict[str, list[ShardedTensor]] = defaultdict(list)
        for shard in nested_values(state):
            if isinstance(shard, ShardedTensor):
                self._shards[shard.key].append(shard)
        self._sources = self._find_sources()
        if unmatched := sorted(self._sources.keys() ^ {weight.name for weight in weights}):
            raise RuntimeError(f"The weight map and Megatron's model disagree about {unmatched[0]}.")

    @torch.no_grad()
    def load(self, model: Path) -> None:
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(path, framework="pt")) for path in weight_files(model)]
            file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118
            for weight in self._weights:
                if weight.name in self._shards:
                    whole = fuse(weight, lambda name: file_of[name].get_tensor(name))
                    for shard in self._shards[weight.name]:
                        # A shard of a padded vocabulary reaches past the end of the stored tensor.
                        stored = whole[_place(shard).slices]
                        shard.data[: len(stored)] = stored
                        shard.data[len(stored) :] = 0

    @torch.no_grad()
    def gather(self, weight: Weight) -> dict[str, torch.Tensor]:
        """The weight's Hugging Face tensors on rank 0, and nothing elsewhere."""
        own = {_place(shard): shard.data for shard in self._shards.get(weight.name, [])}
        places = self._sources[weight.name]
        if dist.get_rank() != 0:
            for place in places:
                if place in own:
                    dist.send(own[place].contiguous(), dst=0)
            return {}
        extents = zip(*([axis.stop for axis in place.slices] for place in places), strict=True)
        whole = self._example.new_empty([max(ends) for ends in extents])
        for place in places:
            if place not in own:
                own[place] = whole.new_empty(place.shape)
                dist.recv(own[place], src=place.rank)
            whole[place.slices] = own[place]
        return unfuse(weight, whole)

    def _find_sources(self) -> dict[str, list[Place]]:
        """For each tensor, the one copy of each of its shards that counts."""
        own = [
            (name, _place(shard))
            for name, shards in self._shards.items()
            for shard in shards
            if is_main_replica(shard.replica_id)
        ]
        by_rank: list[list[tuple[str, Place]]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(by_rank, own)
        sources = defaultdict(list)
        for entries in by_rank:
            for name, place in entries:
                sources[name].append(place)
        return dict(sources)


def _place(shard: ShardedTensor) -> Place:
    return Place(dist.get_rank(), tuple(shard.global_offset), tuple(shard.local_shape))
