"""How a batch is divided among the data-parallel ranks, so that each fetches only its own share. Needs no torch.

The division is made from lengths alone. The tensor-, context- and pipeline-parallel ranks of one copy of the model
all get that copy's share.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from reprise.engines.models.batching import in_batches, in_bins
from reprise.engines.system.stored import Stored

if TYPE_CHECKING:
    import pyarrow as pa

# Smaller pieces balance better, but each repeats its prompt. These fractions of a rank's share are tried.
_PIECES_PER_RANK = (1, 2, 4, 8, 16)
# Each rank with a piece of a group fetches the whole group, so a smaller gain than this is not worth a split.
_WORTH_A_SPLIT = 1.02

Logprobs = list[Sequence[float]]
"""For each of some responses, the log-probability of each token that the model wrote."""


class DataRank(NamedTuple):
    """A rank's place in data parallelism."""

    copy: int
    """Which copy of the model it is a part of."""
    reports: bool
    """Whether its results count as that copy's. That is so for one rank of each copy, in the last pipeline stage."""
    shares_prompts: bool


class Prefix(NamedTuple):
    """Responses that can share one pass over the tokens that they start with."""

    shared: int
    members: list[int]

    @property
    def saved_tokens(self) -> int:
        return (self.shared - 1) * (len(self.members) - 1)


@dataclass(frozen=True)
class Outline:
    """What every rank gets of a whole batch, since advantages may compare any of its responses: 20 bytes of each."""

    rewards: array[float]
    groups: array[int]
    lengths: array[int]
    """How many tokens of each response carry loss."""
    inserted: array[int]
    """How many more count towards its length."""

    @classmethod
    def of(cls, responses: Sequence[tuple[float | None, int, int, int]]) -> Outline:
        return cls(*map(array, "fqii", zip(*responses, strict=True)))


class Rows(NamedTuple):
    """Some of the samples of one group."""

    table: Stored[pa.Table]
    numbers: list[int]


@dataclass(frozen=True)
class Share:
    """One copy's part of an RL step."""

    updates: list[list[int]]
    """For each update of the step, the indices of its own responses among those of the batch."""
    rows: list[Rows]
    """Those responses, in the same order."""
    old_logprobs: list[Stored[Logprobs]] | None = None
    """Of its responses after the first update, if a copy of the policy on other devices computes them."""


def divide(prefixes: Sequence[Prefix], lengths: Sequence[int], ranks: Sequence[DataRank]) -> list[list[int]]:
    """The members for each copy of the model, in ascending order. `lengths` has each one's tokens with its prompt."""
    copies = sum(rank.reports for rank in ranks)
    if not ranks[0].shares_prompts:
        prefixes = [Prefix(shared, [member]) for shared, members in prefixes for member in members]

    def tokens(prefix: Prefix) -> int:
        return sum(lengths[member] - 1 for member in prefix.members) - prefix.saved_tokens

    def split(prefix: Prefix, limit: int) -> list[Prefix]:
        pieces = in_batches(prefix.members, lambda member: lengths[member] - prefix.shared, limit - prefix.shared + 1)
        return [Prefix(prefix.shared, members) for members in pieces]

    fair = -(-sum(map(tokens, prefixes)) // copies)
    candidates = [
        in_bins([piece for prefix in prefixes for piece in split(prefix, fair // parts)], tokens, copies)
        for parts in _PIECES_PER_RANK
    ]
    busiest = [max(sum(map(tokens, share)) for share in shares) for shares in candidates]
    chosen = next(each for each, load in zip(candidates, busiest, strict=True) if load <= _WORTH_A_SPLIT * min(busiest))
    return [sorted(member for piece in share for member in piece.members) for share in chosen]
