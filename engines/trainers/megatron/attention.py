"""Puts attention over segments where Megatron's own would be, which knows no row with shared prompts."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

from reprise.engines.accelerators.base import Accelerator
from reprise.engines.trainers.segments import SegmentAttention, Segments


@dataclass(kw_only=True)
class Row(PackedSeqParams):
    segments: Segments
    experts: torch.Tensor | None
    """Of this context rank's part."""


class CoreAttention(torch.nn.Module):
    def __init__(self, accelerator: Accelerator, softmax_scale: float, **_: Any) -> None:
        super().__init__()
        self._attend = SegmentAttention(accelerator, softmax_scale)

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, packed_seq_params: Row, **__: Any
    ) -> torch.Tensor:
        return self._attend(query, key, value, packed_seq_params.segments, parallel_state.get_context_parallel_group())
