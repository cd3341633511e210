"""Delivers to a service from a thread, so that the run never waits for one that is slow or down."""

import threading
from collections.abc import Callable
from contextvars import copy_context

_SECONDS_BETWEEN_ROUNDS = 5


class BackgroundSender:
    def __init__(self, service: str, deliver: Callable[[], None], log_warning: Callable[[str], None]) -> None:
        """`deliver` sends all that is waiting, and raises if it cannot."""
        self._service = service
        self._deliver = deliver
        self._log_warning = log_warning
        self._changes = threading.Condition()
        self._requested = self._finished = 0
        self._is_down = self._is_closed = False
        threading.Thread(target=copy_context().run, args=[self._run], daemon=True).start()

    def wake(self) -> int:
        """Starts a round of delivery at once, and gives its number."""
        with self._changes:
            self._requested += 1
            self._changes.notify_all()
            return self._requested

    def flush(self, seconds: float) -> bool:
        """Waits for one whole round. Tells whether it delivered everything."""
        requested = self.wake()
        with self._changes:
            return self._changes.wait_for(lambda: self._finished >= requested, seconds) and not self._is_down

    def close(self) -> None:
        self._is_closed = True
        self.wake()

    def _run(self) -> None:
        while True:
            with self._changes:
                self._changes.wait_for(lambda: self._requested > self._finished, _SECONDS_BETWEEN_ROUNDS)
                requested = self._requested
            if self._is_closed:
                return
            try:
                self._deliver()
                is_down = False
            except Exception as error:
                is_down = True
                if not self._is_down and not self._is_closed:
                    cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                    self._log_warning(f"{self._service} does not respond. The run goes on and resends later. ({cause})")
            with self._changes:
                self._finished, self._is_down = requested, is_down
                self._changes.notify_all()
