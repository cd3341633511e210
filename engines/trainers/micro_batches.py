"""Groups a batch by shared prompts, and divides it among ranks and micro-batches. Needs no torch."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, takewhile
from typing import TYPE_CHECKING, NamedTuple

from reprise.engines.models.batching import in_batches
from reprise.engines.models.flops import Work

if TYPE_CHECKING:
    from reprise.artifacts.data.tokens.prompts import Prompt
    from reprise.artifacts.formats.rollouts import Sample

# JOINED: Divides the answers of an update among ranks and micro-batches. Needs no torch.
# Smaller pieces balance better, but each repeats its prompt. These fractions of a rank's share are tried.
_PIECES_PER_RANK = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Response:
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
class PromptGroup:
    """A prompt with some of its answers, which share one pass over it."""

    prompt: list[int]
    answers: list[Response]
    images: Sequence[str] = ()

    @cached_property
    def tokens(self) -> int:
        return len(self.prompt) - 1 + sum(len(answer.token_ids) for answer in self.answers)

    @property
    def work(self) -> Work:
        shared = len(self.prompt) - 1
        return sum((Work.of(len(each.token_ids), shared, len(each.written)) for each in self.answers), Work.of(shared))

    def unshared(self) -> list[PromptGroup]:
        return [PromptGroup(self.prompt, [answer], self.images) for answer in self.answers]


def prompt_groups(samples: Sequence[Sample], chosen: Iterable[int], replays: bool = True) -> list[PromptGroup]:
    """The generator's choice of experts holds only for the model that it had."""
    starts = [0, *accumulate(len(sample.logprobs) for sample in samples)]

    def answer(index: int) -> Response:
        sample = samples[index]
        return Response(list(sample.response_ids), starts[index], sample.inserted, sample.experts if replays else None)

    return [
        PromptGroup(prompt, list(map(answer, members)), images)
        for (prompt, images), members in groupby(chosen, key=lambda i: (samples[i].prompt_ids, samples[i].images))
    ]


def tokens_in(trees: Sequence[PromptGroup]) -> int:
    return sum(tree.tokens for tree in trees)


def partition_micro_batches(trees: Sequence[PromptGroup], budget: int, ranks: int) -> list[list[list[PromptGroup]]]:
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


def _spread(pieces: Sequence[PromptGroup], count: int) -> list[list[PromptGroup]]:
    """The largest piece first, each to the heap that is smallest so far."""
    heaps: list[list[PromptGroup]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        load, index = loads[0]
        heaps[index].append(piece)
        heapq.heapreplace(loads, (load + piece.tokens, index))
    return heaps


def _split(tree: PromptGroup, limit: int) -> list[PromptGroup]:
    pieces = in_batches(tree.answers, lambda answer: len(answer.token_ids), limit - (len(tree.prompt) - 1))
    return [PromptGroup(tree.prompt, answers, tree.images) for answers in pieces]


# JOINED: Groups a batch's examples by the tokens that they start with, so that a shared system prompt is computed once.
# Prompts that branch more often than this save little more.
_MOST_BRANCHINGS = 32


class _Group(NamedTuple):
    shared: int
    members: list[int]

    @property
    def saved_tokens(self) -> int:
        return (self.shared - 1) * (len(self.members) - 1)


def loss_tokens(examples: Sequence[Prompt]) -> int:
    return sum(sum(each.loss_mask) for each in examples)


def prefix_groups(examples: Sequence[Prompt]) -> list[PromptGroup]:
    """Each example is an answer to a prefix of its prompt. The rest of its prompt is read, and not scored."""
    starts = [0, *accumulate(sum(each.loss_mask) for each in examples)]
    prompts = [each.token_ids for each in examples]

    def answer(index: int, shared: int) -> Response:
        example, own = examples[index], prompts[index][shared:]
        masked = (len(own) + place for place, counts in enumerate(example.loss_mask) if not counts)
        return Response([*own, *example.response_ids], starts[index], [*range(len(own)), *masked])

    # An image's tokens are the same whatever it shows.
    groups = [_Group(len(each.token_ids), [index]) for index, each in enumerate(examples) if each.images]
    if texts := sorted((index for index, each in enumerate(examples) if not each.images), key=prompts.__getitem__):
        groups += _best_groups(prompts, texts, _MOST_BRANCHINGS)
    return [
        PromptGroup(
            prompts[members[0]][:shared], [answer(index, shared) for index in members], examples[members[0]].images
        )
        for shared, members in groups
    ]


def _best_groups(prompts: Sequence[list[int]], members: list[int], branchings: int) -> list[_Group]:
    """Of sorted prompts: all of them under their common prefix, or each branch under a longer one of its own."""
    first, last = prompts[members[0]], prompts[members[-1]]
    shared = sum(takewhile(bool, (ours == theirs for ours, theirs in zip(first, last, strict=False))))
    whole = _Group(shared, members)
    if first == last or (shared and not branchings):
        return [whole]
    branches = groupby(members, key=lambda index: prompts[index][shared : shared + 1])
    apart = [group for _, own in branches for group in _best_groups(prompts, list(own), branchings - 1)]
    return [whole] if shared and whole.saved_tokens >= sum(each.saved_tokens for each in apart) else apart
