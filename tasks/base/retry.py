"""Retries with exponential back-off when a service is down or busy. Any other error is raised at once."""

from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from reprise.artifacts.errors import TransientError

T = TypeVar("T")
_LONGEST_WAIT_SECONDS = 300


def with_retries(work: Callable[[], T], retries: int, before_waiting: Callable[[str], None]) -> T:
    """Prefect's own retries would not do, since a stage also calls services before its task begins."""

    def announce(state: RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        before_waiting(f"trying again in {state.upcoming_sleep:.0f} s ({state.attempt_number} of {retries}). {error}")

    return Retrying(
        retry=retry_if_exception_type(TransientError),
        stop=stop_after_attempt(1 + retries),
        wait=wait_exponential(multiplier=2, max=_LONGEST_WAIT_SECONDS),
        before_sleep=announce,
        reraise=True,
    )(work)
