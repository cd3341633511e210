"""Collectives that both back ends need."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def all_to_all(
    group: dist.ProcessGroup,
    rows: torch.Tensor,
    sent: Sequence[int] | None = None,
    received: Sequence[int] | None = None,
) -> torch.Tensor:
    """Differentiable. `sent` and `received` count the rows for and from each rank, and are equal unless given."""
    return _AllToAll.apply(rows, group, sent, received)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, group: dist.ProcessGroup, sent: list[int] | None, received: list[int] | None
    ) -> torch.Tensor:
        context.way_back = group, received, sent
        result = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *context.way_back), None, None, None
