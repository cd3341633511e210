"""The rows that `share` and `limit` take, by a hash of the prompt that is the same everywhere.

Evaluation takes the low end of the hash's range and validation the high end. Training's `limit` takes the middle, which
neither reaches.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from reprise.artifacts.data.messages import Message, asked_in, system_in

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]
Positions = NDArray[np.float64]
End = Literal["low", "middle", "high"]

# Brackets and operators count, since some tasks differ in nothing else. A change here moves rows to the other side.
_IGNORED = re.compile(r"[\s.,;:?!'\"`$_\-\xa1\xab\xbb\xbf\u2010-\u2027\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]+")


def position_of(messages: Sequence[Message], image_digests: str, with_system: bool = False) -> float:
    """From 0 to 1."""
    text = system_in(messages) + asked_in(messages) if with_system else asked_in(messages)
    digest = hashlib.sha256((_IGNORED.sub("", text.casefold()) + image_digests).encode()).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def distances(positions: Positions, end: End) -> Positions:
    return {"low": positions, "high": 1 - positions, "middle": np.abs(positions - 0.5)}[end]


def share_of(distance: Positions, labels: Numbers, share: float, free: Mask) -> Mask:
    """Of the `free` rows. A label with 1/share prompts or more gives some of its rows, and never all."""
    taken = free & (distance < share)
    nearest, farthest = [], []
    for rows in _by_label(labels):
        own = distance[rows[free[rows]]]
        if len(np.unique(distance[rows])) * share >= 1 - 1e-9 and len(own):
            if own.max() < share:
                farthest.append(own.max())
            elif own.max() > own.min() >= share:
                nearest.append(own.min())
    # By the hash, so that rows with the same prompt stay together.
    return free & (taken | np.isin(distance, nearest)) & ~np.isin(distance, farthest)


def ranks_of(distance: Positions, labels: Numbers, prompts: Numbers) -> Numbers:
    """A `limit` takes the rows of a lower rank: the nearest of each label, and then the nearest of all.

    The rows of one prompt share a rank.
    """
    order = np.argsort(distance, kind="stable")
    is_later = np.ones(len(order), bool)
    is_later[np.unique(labels[order], return_index=True)[1]] = False
    order = order[np.argsort(is_later, kind="stable")]
    _, first, prompt_of = np.unique(prompts[order], return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[prompt_of][np.argsort(order)]


def _by_label(labels: Numbers) -> Iterator[Numbers]:
    order = np.argsort(labels, kind="stable")
    return iter(np.split(order, np.flatnonzero(np.diff(labels[order])) + 1))
