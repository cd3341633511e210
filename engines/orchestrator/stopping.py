"""When a run validates, saves and ends (early stopping, time budget), and which of its checkpoints is the best."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from reprise.artifacts.formats.checkpoints import History
from reprise.artifacts.formats.jobs import ValidationJob
from reprise.artifacts.recipe.sections.train import Train

VALIDATIONS_IN_A_RUN = 5
_WORST_SCORE = -1e30


class Stopping:
    def __init__(
        self,
        train: Train,
        validation: ValidationJob | None,
        step: int,
        history: History,
        may_keep_the_start: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`step` is the number of steps that are done. The time budget is counted from this call on."""
        self.step = step
        self.history = history
        self._train = train
        self._validation = validation
        self._clock = clock
        self._counted = clock()
        # A later phase has to beat the model that it was given. A retry can make a saved step the last.
        is_due = self.is_over if step else may_keep_the_start
        self.validates = bool(validation) and is_due and step not in history.scores
        """Whether the step that has just ended is to be scored."""

    @property
    def time_share(self) -> float:
        """The share of `train.max_minutes` that was spent when the last step ended."""
        return self.history.seconds / (60 * self._train.max_minutes) if self._train.max_minutes else 0.0

    @property
    def is_over(self) -> bool:
        return self.step >= self._train.last_step or bool(self.ending)

    @property
    def ending(self) -> str:
        """Why the run is over before its last step. Empty if it is not."""
        if self.step >= self._train.last_step:
            return ""
        patience, best = self._validation and self._validation.patience, self.history.best_step or 0
        if patience and sum(step > best for step in self.history.scores) >= patience:
            return f"the validation score has not improved since step {best} (`validation.patience`)"
        return "its time is used up (`train.max_minutes`)" if self.time_share >= 1 else ""

    @property
    def saves(self) -> bool:
        return self.step % self._train.save_every == 0 or self.is_over or self.step == self.history.best_step

    @property
    def kept_step(self) -> int:
        return self.step if self.history.best_step is None else self.history.best_step

    def advance(self) -> None:
        """Counts a step whose update has been made."""
        before, now = self._part_of_the_run, self._clock()
        self.step += 1
        self.history = self.history.model_copy(update={"seconds": self.history.seconds + now - self._counted})
        self._counted = now
        if self._validation:
            every = self._validation.every
            self.validates = self.is_over or (self.step % every == 0 if every else self._part_of_the_run > before)

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        start = self._clock()
        yield
        self._counted += self._clock() - start

    def note_score(self, score: float, shown: str) -> str:
        """Records a validation score, of which higher is better. Gives a line for the log."""
        scores = self.history.scores | {self.step: score if math.isfinite(score) else _WORST_SCORE}
        self.history = self.history.model_copy(update={"scores": scores})
        best = self.history.best_step
        verdict = "the best so far" if best == self.step else f"step {best} stays the best"
        return f"validation after step {self.step}: {shown}, {verdict}"

    @property
    def _part_of_the_run(self) -> int:
        by_steps = VALIDATIONS_IN_A_RUN * self.step // self._train.last_step
        return max(by_steps, int(VALIDATIONS_IN_A_RUN * self.time_share))
