"""A checksum for each weight. It is a sum, so the checksums of shards add up to it under any layout."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from reprise.artifacts.errors import EngineError

if TYPE_CHECKING:
    import torch

OPTIMIZER_PREFIX = "optimizer."
_BLOCK = 1 << 20


def state_key(kind: str, weight: str) -> str:
    """`kind` is a moment, or `param` for the master weight."""
    return f"{OPTIMIZER_PREFIX}state.{kind}.{weight}"


def checksum(tensor: "torch.Tensor") -> int:
    import torch  # a job's driver only compares checksums, and starts seconds sooner without it

    halves = tensor.contiguous().view(-1).view(torch.int16)
    # In blocks, because a sum first makes a copy in its own type.
    return int(sum(block.sum(dtype=torch.int64) for block in halves.split(_BLOCK)))


def require_checksums(recorded: Mapping[str, int], found: Mapping[str, int], holder: str) -> None:
    """Finds what a probe cannot: a changed expert that the probe's tokens do not reach, or one update too few."""
    if wrong := [label for label, value in recorded.items() if found.get(label) != value]:
        raise EngineError(
            f"{holder} does not hold what the trainer saved: {wrong[0]} differs"
            + (f", and {len(wrong) - 1} more." if len(wrong) > 1 else ".")
        )
