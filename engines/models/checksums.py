"""Checksums that show whether a checkpoint, an export or a generator holds the trainer's weights.

A checksum is a plain sum, so it does not change when a tensor is sharded, fused, transposed or padded with zeros.
A "part" is what an engine may fuse into one tensor, such as the queries, keys and values of a layer.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from reprise.artifacts.errors import EngineError

if TYPE_CHECKING:
    import torch

OPTIMIZER_PREFIX = "optimizer."
_BLOCK = 1 << 20
_LAYER = re.compile(r"\b(layers|blocks)\.\d+\.")
_FUSED = {
    re.compile(r"\b(q|k|v|qkv)(_proj)?\b"): "qkv",
    re.compile(r"\b(gate_proj|up_proj|gate_up_proj|w1|w3|w13_weight)\b"): "gate_up",
    re.compile(r"\b(down_proj|w2|w2_weight)\b"): "down",
    re.compile(r"\bin_proj_\w+"): "in_proj",
}


def state_key(kind: str, weight: str) -> str:
    """The key of optimizer state in a checkpoint. `kind` is a moment of AdamW, or `param` for the master weight."""
    return f"{OPTIMIZER_PREFIX}state.{kind}.{weight}"


def checksum(tensor: "torch.Tensor") -> int:
    import torch  # a job's driver only compares checksums, and starts seconds sooner without it

    halves = tensor.contiguous().view(-1).view(torch.int16)
    # In blocks, because a sum first makes a copy in its own type.
    return int(sum(block.sum(dtype=torch.int64) for block in halves.split(_BLOCK)))


def require_checksums(recorded: Mapping[str, int], found: Mapping[str, int], holder: str) -> None:
    """Finds what scoring a text cannot: a changed expert that its tokens do not reach, or one update too few."""
    if wrong := [label for label, value in recorded.items() if found.get(label) != value]:
        raise EngineError(
            f"{holder} does not hold what the trainer saved: {wrong[0]} differs"
            + (f", and {len(wrong) - 1} more." if len(wrong) > 1 else ".")
        )


def part_of(tensor: str) -> str:
    """The part that a tensor belongs to, from its name in a model's files or in an engine."""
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
