"""What one process holds on its device, part by part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

GIB = 1 << 30
FLOAT = 4

Part = Literal[
    "weights", "gradients", "optimizer", "reference", "activations", "logits", "buffers", "kv_cache", "states", "sync"
]
Moment = Mapping[Part, float]
"""Bytes that are held at the same time."""


@dataclass(frozen=True)
class Footprint:
    held: Moment
    """All the time."""
    moments: Sequence[Moment]
    """What comes on top of that, at each time when the total could be at its highest."""
    offloaded: Moment = field(default_factory=dict)
    """In the host's memory."""

    @cached_property
    def peak(self) -> int:
        return round(sum(self.held.values()) + max(sum(moment.values()) for moment in self.moments))

    @property
    def host(self) -> int:
        return round(sum(self.offloaded.values()))

    @property
    def parts(self) -> dict[Part, int]:
        """The most that each ever takes. They add up to more than the peak."""
        return {part: size for part in get_args(Part) if (size := self.most(part))}

    def most(self, *parts: Part) -> int:
        return round(sum(self.held.get(part, 0) + max(each.get(part, 0) for each in self.moments) for part in parts))


def beside(more: Moment, moments: Sequence[Moment]) -> list[Moment]:
    """Each moment with that much more."""
    return [{part: each.get(part, 0) + more.get(part, 0) for part in {*each, *more}} for each in moments]
