"""Makes the layers in which tokens meet work on a packed row, of which this rank may have only a part."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from reprise.engines.accelerators.base import Accelerator
from reprise.engines.trainers.collectives import all_to_all
from reprise.engines.trainers.segments import SegmentAttention, Segments


class Mixing:
    segments: Segments
    """Of the row that is on its way forward or backward."""

    def __init__(self, accelerator: Accelerator, context: dist.ProcessGroup, recomputes: bool) -> None:
        self._accelerator = accelerator
        self._context = context
        self._recomputes = recomputes
        self._attention: dict[torch.nn.Module, SegmentAttention] = {}

    def attend(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        scaling: float,
        **__: Any,
    ) -> tuple[torch.Tensor, None]:
        """For transformers' AttentionInterface, whose inputs are shaped [1, heads, tokens, width]."""
        if layer not in self._attention:
            self._attention[layer] = SegmentAttention(self._accelerator, scaling)
        attend = recomputed(self._attention[layer]) if self._recomputes else self._attention[layer]
        q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
        return attend(q, k, v, self.segments, self._context)[None], None

    def separately(self, forward: Callable[..., torch.Tensor], hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        """For a layer with a state, which must start anew for each answer. Each context rank computes the whole row."""
        ranks, lengths = self._context.size(), list[int]()
        for length, prefix in zip(self.segments.lengths, self.segments.prefixes, strict=True):
            lengths.append(length if prefix is None else lengths.pop() + length)  # no prompt is shared
        if ranks > 1:
            hidden_states = all_to_all(self._context, hidden_states.expand(ranks, -1, -1)).flatten(0, 1)[None]
        forward = recomputed(forward) if self._recomputes else forward
        output = torch.cat([forward(each) for each in hidden_states.split(lengths, dim=1)], dim=1)
        return output.chunk(ranks, dim=1)[self._context.rank()]


def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """transformers would do this only in training mode, which also turns dropout on."""
    return partial(checkpoint, forward, use_reentrant=False)
