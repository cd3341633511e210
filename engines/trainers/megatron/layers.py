"""Modules for the slots of Megatron's layer spec. Its stock ones refuse packing and sequence parallelism."""

from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.transformer_config import TransformerConfig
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


class SegmentAttention(torch.nn.Module):
    """Causal attention within each segment of a packed row, which also sees all of the segment's prefix."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        packed_seq_params: Segments,
        **__: Any,
    ) -> torch.Tensor:
        # [tokens, heads, width] becomes one [1, heads, tokens, width] for each segment.
        queries, keys, values = (
            each.transpose(0, 1)[None].split(packed_seq_params.lengths, dim=2) for each in (query, key, value)
        )
        outputs = []
        for q, k, v, prefix in zip(queries, keys, values, packed_seq_params.prefixes, strict=True):
            visible = None
            if prefix is not None:
                k, v = torch.cat([keys[prefix], k], dim=2), torch.cat([values[prefix], v], dim=2)
                visible = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(keys[prefix].shape[2])
            outputs.append(scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, enable_gqa=True))
        return torch.cat(outputs, dim=2)[0].transpose(0, 1)
