"""Divides items by their sizes: tensors into files or buckets, and responses among ranks and micro-batches."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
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


def in_distinct_batches(items: Iterable[ItemT], key_of: Callable[[ItemT], Hashable]) -> list[list[ItemT]]:
    """Batch `n` has the `n`th item of each key."""
    batches: defaultdict[int, list[ItemT]] = defaultdict(list)
    seen: defaultdict[Hashable, int] = defaultdict(int)
    for item in items:
        batches[seen[key := key_of(item)]].append(item)
        seen[key] += 1
    return list(batches.values())


def in_bins(items: Iterable[ItemT], size_of: Callable[[ItemT], int], count: int) -> list[list[ItemT]]:
    """Loads `count` bins alike: the largest item first, each into the bin that is smallest so far."""
    bins: list[list[ItemT]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for size, item in sorted(((size_of(item), item) for item in items), key=lambda each: -each[0]):
        load, index = loads[0]
        bins[index].append(item)
        heapq.heapreplace(loads, (load + size, index))
    return bins
