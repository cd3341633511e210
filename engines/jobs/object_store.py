"""Handles on values in Ray's object store."""

from functools import partial
from typing import Any, TypeVar

import ray

from reprise.engines.system.stored import LostValueError, Stored

T = TypeVar("T")


def stored(reference: Any) -> Stored[Any]:
    """Ray fetches what is passed to a call as a reference before the call starts. It leaves this function alone."""
    return partial(_fetch, reference)


def store(value: T) -> Stored[T]:
    return stored(ray.put(value))


def _fetch(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.ObjectLostError:
        raise LostValueError("Some of the step's rollouts are no longer in Ray's object store.") from None
