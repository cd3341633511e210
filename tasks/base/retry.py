"""Tries again, with back-off, when a service gives no answer. Any other error comes through at once."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from reprise.artifacts.errors import TransientError

T = TypeVar("T")
_LONGEST_WAIT_SECONDS = 300
no_more_waiting = threading.Event()
"""Set by a second Ctrl-C, which ends the wait for a last checkpoint."""


def with_retries(work: Callable[[], T], retries: int, before_waiting: Callable[[str], None]) -> T:
    """Not Prefect's own retries: a stage also asks services before its task begins."""
    for retry in range(1, retries + 1):
        try:
            return work()
        except TransientError as error:
            seconds = min(2**retry, _LONGEST_WAIT_SECONDS)
            before_waiting(f"trying again in {seconds} s ({retry} of {retries} times). {error}")
            time.sleep(seconds)
    return work()
