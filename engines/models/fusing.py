"""Applies one entry of the weight map to tensors, in either direction."""

from collections.abc import Callable

import torch

from reprise.engines.models.weight_map import Weight


def fuse(weight: Weight, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
    """Megatron's tensor, from the Hugging Face tensors that `read` gives by name."""
    grouped = [read(name).unflatten(0, (weight.groups, -1)) for name in weight.parts]
    return (torch.cat(grouped, dim=1) if len(grouped) > 1 else grouped[0]).flatten(0, 1)


def unfuse(weight: Weight, fused: torch.Tensor) -> dict[str, torch.Tensor]:
    """The Hugging Face tensors in Megatron's, without the rows that pad a vocabulary."""
    grouped = fused[: weight.shape[0]].unflatten(0, (weight.groups, -1))
    pieces = grouped.split([shape[0] // weight.groups for shape in weight.parts.values()], dim=1)
    return {name: piece.flatten(0, 1).contiguous() for name, piece in zip(weight.parts, pieces, strict=True)}
