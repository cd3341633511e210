"""The account of every drawn prompt, which bounds the age of trained tokens without throwing any away.

Step n trains version n - 1. A draw that starts at version v is therefore due by step v + 1 + `max_staleness`.
Nothing is drawn, and no batch is taken, unless every open draw can still have a place in a step by then.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Generic, TypeVar

from reprise.artifacts.formats.checkpoints import DataPosition

GroupT = TypeVar("GroupT")


@dataclass(frozen=True)
class Batch(Generic[GroupT]):
    groups: list[GroupT]
    filtered: list[GroupT]
    """Those that were put aside since the batch before."""


class Buffer(Generic[GroupT]):
    def __init__(self, position: DataPosition, steps: range, groups_per_step: int, max_staleness: int) -> None:
        self.version = steps.start - 1
        """No generator is behind this."""
        self._step, self._last_step = steps.start, steps.stop - 1
        self._size = groups_per_step
        self._max_staleness = max_staleness
        self._drawn = position.drawn
        self._to_repeat = sorted(position.unsettled)
        self._due: dict[int, int] = {}
        # By the step that they are due at. `take` is tried after each group, so it must not look at every draw.
        self._open_counts, self._finished_counts = Counter[int](), Counter[int]()
        self._finished: dict[int, GroupT] = {}
        self._filtered: dict[int, GroupT] = {}

    @property
    def position(self) -> DataPosition:
        """Where a run goes on from, once the batches taken so far are trained."""
        return DataPosition(drawn=self._drawn, unsettled=sorted([*self._to_repeat, *self._due, *self._filtered]))

    @property
    def filtered(self) -> list[GroupT]:
        """Since the last batch."""
        return [self._filtered[draw] for draw in sorted(self._filtered)]

    @property
    def has_room(self) -> bool:
        return len(self._due) < (self._deadline - self._step + 1) * self._size

    def draw(self) -> int:
        assert self.has_room
        number = self._to_repeat.pop(0) if self._to_repeat else self._drawn
        self._drawn = max(self._drawn, number + 1)
        self._due[number] = self._deadline
        self._open_counts[self._deadline] += 1
        return number

    def finish(self, draw: int, group: GroupT) -> None:
        self._finished[draw] = group
        self._finished_counts[self._due[draw]] += 1

    def filter(self, draw: int, group: GroupT) -> None:
        self._open_counts -= Counter([self._due.pop(draw)])
        self._filtered[draw] = group

    def take(self) -> Batch[GroupT] | None:
        """The next step's batch. None if too few are finished, or if one that is not would expire."""
        if not self._can_take():
            return None
        chosen = sorted(self._finished, key=lambda draw: (self._due[draw], draw))[: self._size]
        taken = Counter(self._due.pop(draw) for draw in chosen)
        self._open_counts -= taken
        self._finished_counts -= taken
        self._step += 1
        filtered, self._filtered = self.filtered, {}
        return Batch([self._finished.pop(draw) for draw in sorted(chosen)], filtered)

    def _can_take(self) -> bool:
        """The most urgent finished ones would go, and the rest must fit into the later steps."""
        wanted, left = self._size, 0
        for due, count in sorted(self._open_counts.items()):
            going = min(wanted, self._finished_counts[due])
            wanted, left = wanted - going, left + count - going
            if left > (due - self._step) * self._size:
                return False
        return not wanted

    @property
    def _deadline(self) -> int:
        return min(self.version + 1 + self._max_staleness, self._last_step)
