"""Which prompt each draw gets. It follows from the draw's number alone, so a resumed run needs no other state."""

import math
import random
from array import array
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from reprise.artifacts.formats.outputs import Part


class PromptOrder:
    """Each epoch is a new shuffle. In a weighted mix, each source goes through epochs of its own."""

    def __init__(self, rows: int, seed: int, parts: Sequence[Part] = ()) -> None:
        is_mix = len(parts) > 1 and all(part.weight for part in parts)
        self._sizes = [part.rows for part in parts] if is_mix else [rows]
        weights = [Fraction(str(part.weight)) for part in parts] if is_mix else [Fraction(1)]
        self._shares_of_the_rest = [weight / sum(weights[index:]) for index, weight in enumerate(weights)]
        self._seeds = [f"{seed} source {index}" for index in range(len(parts))] if is_mix else [str(seed)]
        self._shuffled = lru_cache(maxsize=2 * len(self._sizes))(self._shuffle)

    def row_of(self, draw: int) -> int:
        source, own_draw = self._source_of(draw)
        epoch, place = divmod(own_draw, self._sizes[source])
        return sum(self._sizes[:source]) + self._shuffled(source, epoch)[place]

    def _source_of(self, draw: int) -> tuple[int, int]:
        """With the number of its earlier draws. Each takes its share, evenly spaced, and passes the others on."""
        for source, share in enumerate(self._shares_of_the_rest):
            before, after = (math.floor(draws * share + Fraction(1, 2)) for draws in (draw, draw + 1))
            if after > before:
                return source, before
            draw -= before
        raise AssertionError("the last source takes every draw")

    def _shuffle(self, source: int, epoch: int) -> Sequence[int]:
        rows = array("I", range(self._sizes[source]))  # 4 bytes a row, where a list takes 40
        random.Random(f"order {self._seeds[source]} {epoch}").shuffle(rows)
        return rows[::-1]  # the order in which `random.sample` would draw them
