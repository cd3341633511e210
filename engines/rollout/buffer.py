"""The rollout buffer, which bounds staleness (how far off-policy a sample may be).

Where is a stale sample dropped? Nowhere: no sample ever becomes too stale, so none is dropped. The buffer holds
generation and training back instead:

- `has_room` lets a prompt start only if a step can still train it in time.
- `take` makes the trainer wait for a slow group that would otherwise become too old.

Step n trains the weights of version n - 1. So a prompt that starts under version v has its deadline at step
v + 1 + `rollout.max_staleness`. Samples are left out for other reasons only, in `Producer._is_usable`.
"""

from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

from reprise.artifacts.formats.checkpoints import DataPosition

GroupT = TypeVar("GroupT")


class Buffer(Generic[GroupT]):
    """Follows each prompt, by its index in the run's order, until its group is trained or filtered."""

    def __init__(self, position: DataPosition, steps: range, groups_per_step: int, max_staleness: int) -> None:
        self.version = steps.start - 1
        """The weight version that every generator has."""
        self._step, self._last_step = steps.start, steps.stop - 1
        self._size = groups_per_step
        self._max_staleness = max_staleness
        self._started = position.drawn
        self._to_repeat = sorted(position.unsettled)
        self._deadlines: dict[int, int] = {}
        # Counts by deadline. `take` is tried after each group, so it must not look at every prompt.
        self._open_counts, self._finished_counts = Counter[int](), Counter[int]()
        self._finished: dict[int, GroupT] = {}
        self._filtered: dict[int, GroupT] = {}

    @property
    def position(self) -> DataPosition:
        """Where a run goes on from, once the batches taken so far are trained."""
        return DataPosition(
            drawn=self._started, unsettled=sorted([*self._to_repeat, *self._deadlines, *self._filtered])
        )

    @property
    def filtered(self) -> list[GroupT]:
        """The groups that were filtered since the last batch."""
        return [self._filtered[prompt_index] for prompt_index in sorted(self._filtered)]

    @property
    def has_room(self) -> bool:
        return len(self._deadlines) < (self._next_deadline - self._step + 1) * self._size

    def start_prompt(self) -> int:
        """Gives the index of the next prompt. Those that a checkpoint left unfinished come first."""
        assert self.has_room
        prompt_index = self._to_repeat.pop(0) if self._to_repeat else self._started
        self._started = max(self._started, prompt_index + 1)
        self._deadlines[prompt_index] = self._next_deadline
        self._open_counts[self._next_deadline] += 1
        return prompt_index

    def finish(self, prompt_index: int, group: GroupT) -> None:
        self._finished[prompt_index] = group
        self._finished_counts[self._deadlines[prompt_index]] += 1

    def filter(self, prompt_index: int, group: GroupT) -> None:
        self._open_counts -= Counter([self._deadlines.pop(prompt_index)])
        self._filtered[prompt_index] = group

    def repeat(self, is_lost: Callable[[GroupT], bool]) -> None:
        """Forgets those of the waiting groups. Their prompts start again, as after a checkpoint."""
        for prompt_index in [index for index, group in self._finished.items() if is_lost(group)]:
            self._finished_counts -= Counter([self._deadlines[prompt_index]])
            self.filter(prompt_index, self._finished.pop(prompt_index))
        lost = [index for index, group in self._filtered.items() if is_lost(group)]
        for prompt_index in lost:
            del self._filtered[prompt_index]
        self._to_repeat = sorted([*self._to_repeat, *lost])

    def take(self) -> tuple[list[GroupT], list[GroupT]] | None:
        """The next step's groups, and those filtered since the last step.

        None if too few groups are finished, or if going on would make an unfinished one miss its deadline.
        """
        if not self._can_take():
            return None
        chosen = sorted(self._finished, key=lambda index: (self._deadlines[index], index))[: self._size]
        taken = Counter(self._deadlines.pop(prompt_index) for prompt_index in chosen)
        self._open_counts -= taken
        self._finished_counts -= taken
        self._step += 1
        filtered, self._filtered = self.filtered, {}
        return [self._finished.pop(prompt_index) for prompt_index in sorted(chosen)], filtered

    def _can_take(self) -> bool:
        """The most urgent finished groups would be taken, and all others must fit into later steps in time."""
        wanted, left = self._size, 0
        for deadline, count in sorted(self._open_counts.items()):
            going = min(wanted, self._finished_counts[deadline])
            wanted, left = wanted - going, left + count - going
            if left > (deadline - self._step) * self._size:
                return False
        return not wanted

    @property
    def _next_deadline(self) -> int:
        return min(self.version + 1 + self._max_staleness, self._last_step)
