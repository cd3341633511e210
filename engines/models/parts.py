"""Checksums of a model's parts, which the trainer and the generators can both find.

A part is what an engine may fuse into one tensor, such as a layer's queries, keys and values. Its checksum is a sum, so
it does not change when the part is fused, transposed, divided among ranks or padded with zeros.
"""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from reprise.engines.models.checksums import checksum

if TYPE_CHECKING:
    import torch

_LAYER = re.compile(r"\b(layers|blocks)\.\d+\.")
_FUSED = {
    re.compile(r"\b(q|k|v|qkv)(_proj)?\b"): "qkv",
    re.compile(r"\b(gate_proj|up_proj|gate_up_proj|w1|w3|w13_weight)\b"): "gate_up",
    re.compile(r"\b(down_proj|w2|w2_weight)\b"): "down",
    re.compile(r"\bin_proj_\w+"): "in_proj",
}


def part_of(tensor: str) -> str:
    """From its name in a model's files or in an engine."""
    layer = _LAYER.search(tensor)
    module = tensor.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    module = next((fused for pattern, fused in _FUSED.items() if pattern.fullmatch(module)), module)
    return f"{layer[0] if layer else ''}{module}{'.bias' * tensor.endswith('.bias')}"


def part_checksums(tensors: "Iterable[tuple[str, torch.Tensor]]", parts: Sequence[str]) -> list[int]:
    sums = dict.fromkeys(parts, 0)
    for name, tensor in tensors:
        if (part := part_of(name)) in sums and tensor.numel() and tensor.is_floating_point():
            sums[part] += checksum(tensor.detach())
    return list(sums.values())
