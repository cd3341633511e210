"""Checks the trainers' attention on a device, forward and backward, against the plain formula on the host."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from reprise.artifacts.formats.doctor import Check
from reprise.artifacts.recipe.schema import Precision
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.trainers.ops.attention import SegmentAttention, Segments

# A prompt with three responses, and two sequences without one. No length suits a kernel's blocks.
_LENGTHS, _PREFIXES = [37, 150, 1, 70, 131, 9], [None, 0, 0, 0, None, None]
_HEADS, _KV_HEADS, _WIDTH = 4, 2, 128
_SCALE = 0.11  # not the one that a kernel would choose
# For the error's norm, as a share of the right value's. Rounding to bfloat16 alone gives 0.002.
_TOLERANCES: dict[Precision, float] = {"float32": 1e-3, "bfloat16": 0.02}
_RESULTS = ("output", "queries' gradient", "keys' gradient", "values' gradient")


def check_attention(accelerator: Accelerator, precision: Precision) -> Check:
    """The process must have taken its device."""
    random, device = torch.Generator().manual_seed(0), torch.device(accelerator.torch_device)
    *inputs, upstream = (
        torch.randn(sum(_LENGTHS), heads, _WIDTH, generator=random).to(getattr(torch, precision))
        for heads in (_HEADS, _KV_HEADS, _KV_HEADS, _HEADS)
    )
    layer, segments = SegmentAttention(accelerator, _SCALE), Segments(_LENGTHS, _PREFIXES, device)
    alone: Any = SimpleNamespace(size=lambda: 1)
    attend = partial(layer, segments=segments, group=alone)
    found = _both_ways(attend, [each.to(device) for each in (*inputs, upstream)])
    expected = _both_ways(_plain_attention, [each.double() for each in (*inputs, upstream)])
    errors = [float((own.cpu() - right).norm() / right.norm()) for own, right in zip(found, expected, strict=True)]
    for result, error in zip(_RESULTS, errors, strict=True):
        if not error <= _TOLERANCES[precision]:  # NaN fails too
            return Check(name="attention", state="failed", detail=f"in {precision}, the {result} is {error:.1%} off")
    detail = f"forward and backward are within {max(errors):.1g} of the formula, in {precision}"
    if precision not in accelerator.attention_precisions:
        slow = f"{detail}, but without the fused kernel. That needs {' or '.join(accelerator.attention_precisions)}."
        return Check(name="attention", state="warning", detail=slow)
    return Check(name="attention", state="passed", detail=detail)


def _both_ways(attend: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    inputs = [each.detach().requires_grad_() for each in tensors[:-1]]
    output = attend(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, tensors[-1])]


def _plain_attention(*inputs: torch.Tensor) -> torch.Tensor:
    segment = torch.arange(len(_LENGTHS)).repeat_interleave(torch.tensor(_LENGTHS))
    prefix = torch.tensor([-1 if each is None else each for each in _PREFIXES])[segment]
    visible = (segment[:, None] == segment).tril() | (prefix[:, None] == segment)
    query, key, value = (each.transpose(0, 1).repeat_interleave(_HEADS // each.shape[1], 0) for each in inputs)
    return ((_SCALE * query @ key.mT).masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(0, 1)
