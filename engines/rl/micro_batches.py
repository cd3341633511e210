"""Divides the answers of an update among ranks and micro-batches. Needs no torch."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import TYPE_CHECKING

from reprise.engines.models.batching import in_batches
from reprise.engines.models.work import Work

if TYPE_CHECKING:
    from reprise.artifacts.rollouts import Sample

# Smaller pieces balance better, but each repeats its prompt. These fractions of a rank's share are tried.
_PIECES_PER_RANK = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    start: int
    """Where its scored tokens lie among those of all the batch's answers."""
    inserted: Sequence[int] = ()
    """The places of the tokens that the model did not write. They are read, and not scored."""
    experts: bytes | None = None
    """As `Sample.experts`."""

    @cached_property
    def written(self) -> list[int]:
        return sorted(set(range(len(self.token_ids))).difference(self.inserted))


@dataclass(frozen=True)
class Tree:
    """A prompt with some of its answers, which share one pass over it."""

    prompt: list[int]
    answers: list[Answer]
    images: Sequence[str] = ()

    @cached_property
    def tokens(self) -> int:
        return len(self.prompt) - 1 + sum(len(answer.token_ids) for answer in self.answers)

    @property
    def work(self) -> Work:
        shared = len(self.prompt) - 1
        return sum((Work.of(len(each.token_ids), shared, len(each.written)) for each in self.answers), Work.of(shared))

    def unshared(self) -> list[Tree]:
        return [Tree(self.prompt, [answer], self.images) for answer in self.answers]


def trees_of(samples: Sequence[Sample], chosen: Iterable[int], replays: bool = True) -> list[Tree]:
    """The generator's choice of experts holds only for the model that it had."""
    starts = [0, *accumulate(len(sample.logprobs) for sample in samples)]

    def answer(index: int) -> Answer:
        sample = samples[index]
        return Answer(list(sample.response_ids), starts[index], sample.inserted, sample.experts if replays else None)

    return [
        Tree(prompt, list(map(answer, members)), images)
        for (prompt, images), members in groupby(chosen, key=lambda i: (samples[i].prompt_ids, samples[i].images))
    ]


def tokens_in(trees: Sequence[Tree]) -> int:
    return sum(tree.tokens for tree in trees)


def deal(trees: Sequence[Tree], budget: int, ranks: int) -> list[list[list[Tree]]]:
    """Each rank's micro-batches. One is over the budget only if a single answer is.

    All ranks get as many, some empty if need be, because ranks that share experts must make their passes together.
    """
    fair = -(-tokens_in(trees) // ranks)
    limits = dict.fromkeys(min(budget, fair // parts) for parts in _PIECES_PER_RANK)
    candidates = [_spread([piece for tree in trees for piece in _split(tree, limit)], ranks) for limit in limits]
    shares = min(candidates, key=lambda shares: max(map(tokens_in, shares)))

    def fits(count: int) -> bool:
        return all(len(each) == 1 or tokens_in(each) <= budget for share in shares for each in _spread(share, count))

    count = 1 + bisect_left(range(1, max(map(len, shares))), True, key=fits)
    return [_spread(share, count) for share in shares]


def _spread(pieces: Sequence[Tree], count: int) -> list[list[Tree]]:
    """The largest piece first, each to the heap that is smallest so far."""
    heaps: list[list[Tree]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        load, index = loads[0]
        heaps[index].append(piece)
        heapq.heapreplace(loads, (load + piece.tokens, index))
    return heaps


def _split(tree: Tree, limit: int) -> list[Tree]:
    pieces = in_batches(tree.answers, lambda answer: len(answer.token_ids), limit - (len(tree.prompt) - 1))
    return [Tree(tree.prompt, answers, tree.images) for answers in pieces]
