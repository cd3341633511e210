"""The order of a run's prompts. A prompt's row follows from its index alone, so a resumed run needs no other state."""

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

    def row_of(self, prompt_index: int) -> int:
        source, own_index = self._source_of(prompt_index)
        epoch, place = divmod(own_index, self._sizes[source])
        return sum(self._sizes[:source]) + self._shuffled(source, epoch)[place]

    def place_of(self, prompt_index: int) -> tuple[int, range]:
        """The epoch that its source is in, and that source's rows."""
        source, own_index = self._source_of(prompt_index)
        return own_index // self._sizes[source], range(sum(self._sizes[:source]), sum(self._sizes[: source + 1]))

    def _source_of(self, prompt_index: int) -> tuple[int, int]:
        """The source, and the index within it. Each takes its share, evenly spaced, and passes the rest on."""
        for source, share in enumerate(self._shares_of_the_rest):
            before, after = (math.floor(n * share + Fraction(1, 2)) for n in (prompt_index, prompt_index + 1))
            if after > before:
                return source, before
            prompt_index -= before
        raise AssertionError("the last source takes every prompt")

    def _shuffle(self, source: int, epoch: int) -> Sequence[int]:
        rows = array("I", range(self._sizes[source]))  # 4 bytes a row, where a list takes 40
        random.Random(f"order {self._seeds[source]} {epoch}").shuffle(rows)
        return rows[::-1]  # the order in which `random.sample` would give them
