"""Which box of which whole tensor each piece of this rank's model is.

Megatron describes that for its checkpoints. The description serves for loading, sync and the optimizer's state
too, so no code of ours knows how a layout divides a tensor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from reprise.engines.models.weight_map import label


@dataclass(frozen=True)
class Shard:
    parameter: torch.nn.Parameter
    """What the shard is a run of consecutive elements of."""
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
        for begin, offset, shape in boxes(first, end, tuple(self.data.shape)):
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


def boxes(start: int, end: int, shape: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...]]]:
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
def model_shards(policy: torch.nn.Module) -> list[Shard]:
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    shards = []
    for entry in nested_values(policy.sharded_state_dict(metadata={"dp_cp_group": group})):
        pieces = nested_values([entry.build()]) if isinstance(entry, ShardedTensorFactory) else [entry]
        shards += [Shard(entry.data, piece) for piece in pieces if isinstance(piece, ShardedTensor)]
    return shards
