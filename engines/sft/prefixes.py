"""Groups a batch's examples by the tokens that they start with, so that a shared system prompt is computed once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, groupby, takewhile
from typing import TYPE_CHECKING, NamedTuple

from reprise.engines.rl.micro_batches import Answer, Tree

if TYPE_CHECKING:
    from reprise.artifacts.data.prompts import Prompt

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


def prefix_trees(examples: Sequence[Prompt]) -> list[Tree]:
    """Each example is an answer to a prefix of its prompt. The rest of its prompt is read, and not scored."""
    starts = [0, *accumulate(sum(each.loss_mask) for each in examples)]
    prompts = [each.token_ids for each in examples]

    def answer(index: int, shared: int) -> Answer:
        example, own = examples[index], prompts[index][shared:]
        masked = (len(own) + place for place, counts in enumerate(example.loss_mask) if not counts)
        return Answer([*own, *example.response_ids], starts[index], [*range(len(own)), *masked])

    # An image's tokens are the same whatever it shows.
    groups = [_Group(len(each.token_ids), [index]) for index, each in enumerate(examples) if each.images]
    if texts := sorted((index for index, each in enumerate(examples) if not each.images), key=prompts.__getitem__):
        groups += _best_groups(prompts, texts, _MOST_BRANCHINGS)
    return [
        Tree(prompts[members[0]][:shared], [answer(index, shared) for index in members], examples[members[0]].images)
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
