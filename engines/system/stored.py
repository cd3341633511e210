"""A value in Ray's object store, as code that does not import Ray sees it."""

from collections.abc import Callable
from typing import TypeVar

from reprise.artifacts.errors import EngineError

T = TypeVar("T")

Stored = Callable[[], T]
"""Fetches the value, and waits until it is made. The function is small, and can be sent to any process of the job.

The store keeps the value until the last copy of the function is gone, and spills it to the disk if room is short.
"""


class LostValueError(EngineError):
    """The node that held a stored value has gone."""
