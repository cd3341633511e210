"""The NPU's fused attention over packed sequences. MindSpeed's module for it knows only as many queries as keys."""

import functools

import torch
import torch_npu

from reprise.engines.accelerators.base import Sequences

_MASK_SIZE = 2048
_ALIGNED_BOTTOM_RIGHT = 3


@functools.cache
def causal_mask(device: torch.device) -> torch.Tensor:
    """The kernel takes one of this size for sequences of any length. True is hidden."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu(diagonal=1)


def packed_attention(
    scale: float, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Sequences, keys: Sequences
) -> torch.Tensor:
    return torch_npu.npu_fusion_attention(
        query,
        key,
        value,
        query.shape[1],
        "TND",
        atten_mask=causal_mask(query.device),
        scale=scale,
        keep_prob=1.0,
        sparse_mode=_ALIGNED_BOTTOM_RIGHT,
        actual_seq_qlen=queries.ends,
        actual_seq_kvlen=keys.ends,
    )[0]
