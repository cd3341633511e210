"""Attention over a packed row in which responses share their prompt, with Ulysses context parallelism."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from reprise.engines.accelerators.base import Accelerator, Sequences
from reprise.engines.trainers.ops.collectives import all_to_all

# For fewer queries than this, a call to torch's attention costs more than its arithmetic.
_SHORT_SPAN_TOKENS = 64


class Span(NamedTuple):
    """One segment, or several short ones that follow each other and have the same prefix."""

    length: int
    prefix: int | None
    """The index of another span."""
    visible: torch.Tensor | None
    """The mask over the prefix's keys and its own. None for a single segment."""


@dataclass
class Segments:
    lengths: list[int]
    prefixes: list[int | None]
    device: torch.device

    @cached_property
    def with_prefixes(self) -> tuple[torch.Tensor | None, Sequences, Sequences]:
        """The indices of each segment's keys, with its prefix first, and then the sequences of queries and of keys.

        Without any prefix, the keys need no indices. It is computed once, for all layers.
        """
        queries = self._sequences(self.lengths)
        if all(prefix is None for prefix in self.prefixes):
            return None, queries, queries
        starts = [0, *accumulate(self.lengths)]
        seen = [
            torch.cat([torch.arange(starts[each], starts[each + 1]) for each in (prefix, segment) if each is not None])
            for segment, prefix in enumerate(self.prefixes)
        ]
        return torch.cat(seen).to(self.device), queries, self._sequences(list(map(len, seen)))

    @cached_property
    def spans(self) -> list[Span]:
        """For torch's own attention, with the masks that all layers use."""
        joined: list[tuple[int | None, list[int]]] = []
        span_of: list[int] = []
        for length, prefix in zip(self.lengths, self.prefixes, strict=True):
            if prefix is not None and joined[-1][0] == prefix and sum(joined[-1][1]) + length <= _SHORT_SPAN_TOKENS:
                joined[-1][1].append(length)
            else:
                joined.append((prefix, [length]))
            span_of.append(len(joined) - 1)
        return [
            Span(sum(own), None if prefix is None else span_of[prefix], self._mask(prefix, own))
            for prefix, own in joined
        ]

    def _mask(self, prefix: int | None, lengths: list[int]) -> torch.Tensor | None:
        if prefix is None or len(lengths) == 1:
            return None
        own = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool).tril() for length in lengths))
        return pad(own, (self.lengths[prefix], 0), value=True).to(self.device)

    def _sequences(self, lengths: list[int]) -> Sequences:
        ends = list(accumulate(lengths))
        return Sequences(torch.tensor([0, *ends], dtype=torch.int32, device=self.device), ends, max(lengths))


class SegmentAttention:
    """Causal attention within each segment of a packed row, which also sees all of the segment's prefix.

    Context-parallel ranks trade their part of the row for a part of the heads, and back (Jacobs et al., 2023).
    """

    def __init__(self, accelerator: Accelerator, softmax_scale: float) -> None:
        self._scale = softmax_scale
        self._kernel = accelerator.attention_kernel(softmax_scale)
        self._kernel_dtypes = [getattr(torch, each) for each in accelerator.attention_precisions if self._kernel]

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, group: dist.ProcessGroup
    ) -> torch.Tensor:
        """All are shaped [tokens, heads, width]."""
        ranks = group.size()
        attend = self._with_kernel if query.dtype in self._kernel_dtypes else self._span_by_span
        if ranks == 1:
            return attend(query, key, value, segments)

        def whole_row(part: torch.Tensor) -> torch.Tensor:
            # With too few key-value heads to go round, several ranks get the same.
            if part.shape[1] % ranks:
                part = part.repeat_interleave(ranks // math.gcd(part.shape[1], ranks), dim=1)
            return all_to_all(group, part.unflatten(1, (ranks, -1)).transpose(0, 1)).flatten(0, 1)

        output = attend(whole_row(query), whole_row(key), whole_row(value), segments)
        return all_to_all(group, output.unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)

    def _with_kernel(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments
    ) -> torch.Tensor:
        assert self._kernel
        seen, queries, keys = segments.with_prefixes
        key, value = (each.contiguous() if seen is None else each.index_select(0, seen) for each in (key, value))
        return self._kernel(query.contiguous(), key, value, queries, keys).view(query.shape)

    def _span_by_span(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments
    ) -> torch.Tensor:
        # [tokens, heads, width] becomes one [1, heads, tokens, width] for each span.
        # Without a vendor's kernel, torch's backward pass is twice as fast in float32 as in bfloat16.
        lengths = [span.length for span in segments.spans]
        queries, keys, values = (
            each.float().transpose(0, 1)[None].split(lengths, dim=2) for each in (query, key, value)
        )
        outputs = []
        for q, k, v, (_, prefix, visible) in zip(queries, keys, values, segments.spans, strict=True):
            if prefix is not None:
                k, v = torch.cat([keys[prefix], k], dim=2), torch.cat([values[prefix], v], dim=2)
                if visible is None:
                    visible = causal_lower_right(q.shape[2], k.shape[2])  # a mask would rule out flash attention
            outputs.append(
                scaled_dot_product_attention(
                    q, k, v, visible, is_causal=visible is None, scale=self._scale, enable_gqa=True
                )
            )
        return torch.cat(outputs, dim=2)[0].transpose(0, 1).to(query.dtype)
