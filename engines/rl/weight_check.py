"""Holds what a replica has in memory against the trainer's weights, to the bit.

Scores cannot do that: in bfloat16, rounding moves them further than a small update does.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from reprise.artifacts.errors import EngineError
from reprise.engines.models.parts import part_of
from reprise.engines.trainers.base import Bucket

_SYNCS_IN_A_ROUND = 10


class WeightCheck:
    """An engine may hold a part once, on every rank, or in a form of its own, which no checksum can follow.

    Its first sync, which the probe proves since it replaces random weights, shows which. So no device or release
    can raise a false alarm by how it stores a tensor.
    """

    def __init__(self, buckets: Sequence[Bucket], say: Callable[[str], None]) -> None:
        self._sizes = Counter[str]()
        for name, shape in (each for bucket in buckets for each in bucket.shapes.items()):
            self._sizes[part_of(name)] += math.prod(shape)
        self._say = say
        self._copies: dict[Hashable, dict[str, int]] = {}

    @property
    def parts(self) -> list[str]:
        return list(self._sizes)

    def parts_at(self, version: int) -> list[str]:
        """A tenth, in turn: reading all of them would cost a CPU a tenth of each step."""
        size = math.ceil(len(self._sizes) / _SYNCS_IN_A_ROUND)
        start = version % math.ceil(len(self._sizes) / size) * size
        return self.parts[start : start + size]

    def require(self, name: str, engine: type, ranks: int, sent: Mapping[str, int], held: Mapping[str, int]) -> None:
        """The first call for an engine of that size must have all parts."""
        if (copies := self._copies.get((engine, ranks))) is None:
            # Zeros would fit any number of copies.
            copies = {part: n for part, value in sent.items() for n in (1, ranks) if value and held[part] == n * value}
            self._copies[engine, ranks] = copies
            share = sum(self._sizes[part] for part in copies) / self._sizes.total()
            self._say(f"checksums follow {share:.1%} of the weights in {name}")
        if wrong := [part for part, value in sent.items() if part in copies and held[part] != copies[part] * value]:
            raise EngineError(
                f"{name} does not hold the trainer's weights: after a sync, the checksum of {wrong[0]} differs"
                + (f", and {len(wrong) - 1} more." if len(wrong) > 1 else ".")
            )
