"""Divides items into batches of a limited size: tensors into files or buckets, and responses into micro-batches."""

from collections.abc import Callable, Iterable
from typing import TypeVar

ItemT = TypeVar("ItemT")


def in_batches(items: Iterable[ItemT], size_of: Callable[[ItemT], int], capacity: int) -> list[list[ItemT]]:
    """Keeps their order. An item above the capacity is alone in its batch."""
    batches: list[list[ItemT]] = []
    room = 0
    for item in items:
        if size_of(item) > room:
            batches.append([])
            room = capacity
        batches[-1].append(item)
        room -= size_of(item)
    return batches
