"""Modules for the slots of Megatron's layer spec. Its stock ones refuse packing, sequence and context parallelism."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.transformer_config import TransformerConfig
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention


@dataclass
class Segments(PackedSeqParams):
    lengths: list[int] = field(default_factory=list)
    prefixes: list[int | None] = field(default_factory=list)


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        # Tells Megatron that each tensor-parallel rank has only a part of this weight's gradient.
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


class BiasedRowParallelLinear(tensor_parallel.RowParallelLinear):
    """Megatron's one setting for biases would give them to the feed-forward layers too."""

    def __init__(self, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options | {"bias": True})


class SegmentAttention(torch.nn.Module):
    """Causal attention within each segment of a packed row, which also sees all of the segment's prefix.

    Context-parallel ranks trade their part of the row for a part of the heads, and back (Jacobs et al., 2023).
    """

    def __init__(self, softmax_scale: float, **_: Any) -> None:
        super().__init__()
        self._scale = softmax_scale

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        packed_seq_params: Segments,
        **__: Any,
    ) -> torch.Tensor:
        """All are shaped [tokens, heads, width]."""
        group = parallel_state.get_context_parallel_group()
        ranks = group.size()
        if ranks == 1:
            return self._attend(query, key, value, packed_seq_params)

        def whole_row(part: torch.Tensor) -> torch.Tensor:
            # With too few key-value heads to go round, several ranks get the same.
            if part.shape[1] % ranks:
                part = part.repeat_interleave(ranks // math.gcd(part.shape[1], ranks), dim=1)
            return tensor_parallel.all_to_all(group, part.unflatten(1, (ranks, -1)).transpose(0, 1)).flatten(0, 1)

        output = self._attend(whole_row(query), whole_row(key), whole_row(value), packed_seq_params)
        return tensor_parallel.all_to_all(group, output.unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)

    def _attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments) -> torch.Tensor:
        # [tokens, heads, width] becomes one [1, heads, tokens, width] for each segment.
        queries, keys, values = (
            each.transpose(0, 1)[None].split(segments.lengths, dim=2) for each in (query, key, value)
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
        return torch.cat(outputs, dim=2)[0].transpose(0, 1)
