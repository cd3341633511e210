"""Attention over a packed row in which responses share their prompt, with Ulysses context parallelism."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
import torch.distributed as dist
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from reprise.engines.accelerators.base import Accelerator, Sequences
from reprise.engines.trainers.ops.collectives import all_to_all


@dataclass
class Segments:
    lengths: list[int]
    prefixes: list[int | None]
    device: torch.device

    @cached_property
    def with_prefixes(self) -> tuple[torch.Tensor, Sequences, Sequences]:
        """The indices of each segment's keys, with its prefix first, and then the sequences of queries and of keys.

        It is computed once, for all layers.
        """
        starts = [0, *accumulate(self.lengths)]
        seen = [
            torch.cat([torch.arange(starts[each], starts[each + 1]) for each in (prefix, segment) if each is not None])
            for segment, prefix in enumerate(self.prefixes)
        ]
        return torch.cat(seen).to(self.device), self._sequences(self.lengths), self._sequences(list(map(len, seen)))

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

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, group: dist.ProcessGroup
    ) -> torch.Tensor:
        """All are shaped [tokens, heads, width]."""
        ranks = group.size()
        attend = self._with_kernel if self._kernel else self._segment_by_segment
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
        key, value = key.index_select(0, seen), value.index_select(0, seen)
        return self._kernel(query.contiguous(), key, value, queries, keys).view(query.shape)

    def _segment_by_segment(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments
    ) -> torch.Tensor:
        # [tokens, heads, width] becomes one [1, heads, tokens, width] for each segment.
        # Without a vendor's kernel, torch's backward pass is twice as fast in float32 as in bfloat16.
        queries, keys, values = (
            each.float().transpose(0, 1)[None].split(segments.lengths, dim=2) for each in (query, key, value)
        )
        outputs = []
        for q, k, v, prefix in zip(queries, keys, values, segments.prefixes, strict=True):
            visible = None
            if prefix is not None:
                k, v = torch.cat([keys[prefix], k], dim=2), torch.cat([values[prefix], v], dim=2)
                visible = causal_lower_right(q.shape[2], k.shape[2])  # a mask would rule out flash attention
            outputs.append(
                scaled_dot_product_attention(
                    q, k, v, visible, is_causal=visible is None, scale=self._scale, enable_gqa=True
                )
            )
        return torch.cat(outputs, dim=2)[0].transpose(0, 1).to(query.dtype)
