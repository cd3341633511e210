"""Counts the answers that got no reward, says so, and stops the stage if they are too many."""

from collections import deque

from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import EventLog
from reprise.engines.rewards import Grade

_WINDOW = 1000
# A share is taken of at least this many answers, so that one unlucky group does not end a run at its start.
_FEWEST = 200


class Failures:
    def __init__(self, max_share: float, events: EventLog) -> None:
        self._max_share = max_share
        self._events = events
        self._latest: deque[bool] = deque(maxlen=_WINDOW)
        self._total = 0
        self._last = ""

    def note(self, grade: Grade, row: int) -> None:
        self._latest.append(grade.error is not None)
        if grade.error is None:
            return
        self._total += 1
        self._last = f"The last was to row {row + 1}: {grade.error.rstrip('.')}."
        if self._total.bit_count() == 1:  # ever more seldom
            self._events.warning(f"Answers without a reward so far: {self._total}. {self._last}")
        if sum(self._latest) > self._max_share * max(_FEWEST, len(self._latest)):
            self.require_few(sum(self._latest), len(self._latest))

    def require_few(self, failed: int, answers: int) -> None:
        if failed > self._max_share * answers:
            raise EngineError(
                f"{failed} of {answers} answers got no reward, which is more than `reward.max_failure_share` "
                f"allows. {self._last} Mend that, and retry the run."
            )
