"""Dynamic batching: groups a rank's share by prompts, and divides it into micro-batches by a token budget.

Responses to one prompt share the pass over it (prefix sharing). Needs no torch.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise, takewhile
from typing import TYPE_CHECKING

from reprise.engines.models.batching import in_batches, in_bins
from reprise.engines.models.flops import Work
from reprise.engines.trainers.shares import Prefix

if TYPE_CHECKING:
    from reprise.artifacts.data.tokens.prompts import Prompt
    from reprise.artifacts.formats.rollouts import Sample

# Prompts that branch more often than this save little more.
_MOST_BRANCHINGS = 32


@dataclass(frozen=True)
class Response:
    token_ids: list[int]
    start: int
    """The index of its first scored token among those of the rank's share."""
    masked_positions: Sequence[int] = ()
    """The indices of the tokens outside the loss mask, such as a tool's output. They are read, and not scored."""
    experts: bytes | None = None
    """The generator's choice of experts, as `Sample.experts` has it."""

    @cached_property
    def scored(self) -> list[int]:
        """The indices of the tokens in the loss mask."""
        return sorted(set(range(len(self.token_ids))).difference(self.masked_positions))


@dataclass(frozen=True)
class PromptGroup:
    """A prompt with some of its responses, which share one pass over it."""

    prompt: list[int]
    responses: list[Response]
    images: Sequence[str] = ()

    @cached_property
    def tokens(self) -> int:
        return len(self.prompt) - 1 + sum(len(response.token_ids) for response in self.responses)

    @property
    def work(self) -> Work:
        shared = len(self.prompt) - 1
        return sum((Work.of(len(each.token_ids), shared, len(each.scored)) for each in self.responses), Work.of(shared))

    def unshared(self) -> list[PromptGroup]:
        return [PromptGroup(self.prompt, [response], self.images) for response in self.responses]


def prompt_groups(samples: Sequence[Sample], chosen: Iterable[int], replays: bool = True) -> list[PromptGroup]:
    """Groups the `chosen` samples. `replays` keeps the generator's choice of experts, which suits only the policy."""
    starts = [0, *accumulate(len(sample.logprobs) for sample in samples)]
    groups: dict[tuple[int | str, ...], PromptGroup] = {}
    for index in chosen:
        images = samples[index].images
        for prompt, response in _sequences(samples[index], starts[index], replays):
            groups.setdefault((*prompt, *images), PromptGroup(prompt, [], images)).responses.append(response)
    return list(groups.values())


def _sequences(sample: Sample, start: int, replays: bool) -> Iterator[tuple[list[int], Response]]:
    """The sample's prompt and response. An agent's episode has a pair for each branch or rewritten history."""
    prompt, experts = sample.prompt_ids, sample.experts if replays else None
    if len(sample.sequence_starts) < 2:
        yield prompt, Response(list(sample.response_ids), start, sample.masked_positions, experts)
        return
    tokens, masked = [*prompt, *sample.response_ids], set(sample.masked_positions)
    width = len(experts or b"") // (len(tokens) - len(sample.sequence_starts))
    for number, (first, end) in enumerate(pairwise([*sample.sequence_starts, len(tokens)])):
        scored = {place for place in range(max(first, len(prompt)), end) if place - len(prompt) not in masked}
        edge = min(scored)
        if edge - first > len(prompt) and tokens[first : first + len(prompt)] == prompt:
            edge = first + len(prompt)  # so that it shares the pass over that prompt
        own_masked = [place - edge for place in range(edge, end) if place not in scored]
        own_experts = experts and experts[(first - number) * width : (end - number - 1) * width]
        yield tokens[first:edge], Response(tokens[edge:end], start, own_masked, own_experts)
        start += len(scored)


def tokens_in(groups: Sequence[PromptGroup]) -> int:
    return sum(group.tokens for group in groups)


def fewest_micro_batches(groups: Sequence[PromptGroup], budget: int) -> int:
    """With that many or more, a micro-batch is over the budget only if a single response is."""

    def fits(count: int) -> bool:
        return all(len(each) == 1 or tokens_in(each) <= budget for each in _spread(pieces, count))

    pieces = [piece for group in groups for piece in _split(group, budget)]
    return 1 + bisect_left(range(1, len(pieces)), True, key=fits)


def micro_batches(groups: Sequence[PromptGroup], budget: int, count: int) -> list[list[PromptGroup]]:
    """That many, some empty if need be."""
    return _spread([piece for group in groups for piece in _split(group, budget)], count)


def _spread(pieces: Sequence[PromptGroup], count: int) -> list[list[PromptGroup]]:
    return in_bins(pieces, lambda piece: piece.tokens, count)


def _split(group: PromptGroup, limit: int) -> list[PromptGroup]:
    pieces = in_batches(group.responses, lambda response: len(response.token_ids), limit - (len(group.prompt) - 1))
    return [PromptGroup(group.prompt, responses, group.images) for responses in pieces]


def loss_tokens(examples: Sequence[Prompt]) -> int:
    return sum(sum(each.loss_mask) for each in examples)


def prefix_groups(examples: Sequence[Prompt]) -> list[PromptGroup]:
    """Groups SFT examples by the tokens that they start with, so that a shared system prompt is computed once.

    Each example becomes a response to that prefix, with the rest of its prompt outside the loss mask.
    """
    starts = [0, *accumulate(sum(each.loss_mask) for each in examples)]
    prompts = [each.token_ids for each in examples]

    def response(index: int, shared: int) -> Response:
        example, own = examples[index], prompts[index][shared:]
        masked = (len(own) + place for place, counts in enumerate(example.loss_mask) if not counts)
        return Response([*own, *example.response_ids], starts[index], [*range(len(own)), *masked])

    return [
        PromptGroup(
            prompts[members[0]][:shared], [response(index, shared) for index in members], examples[members[0]].images
        )
        for shared, members in shared_prefixes(examples)
    ]


def shared_prefixes(examples: Sequence[Prompt]) -> list[Prefix]:
    prompts = [each.token_ids for each in examples]
    # An image's tokens are the same whatever it shows.
    prefixes = [Prefix(len(each.token_ids), [index]) for index, each in enumerate(examples) if each.images]
    if texts := sorted((index for index, each in enumerate(examples) if not each.images), key=prompts.__getitem__):
        prefixes += _best_prefixes(prompts, texts, _MOST_BRANCHINGS)
    return prefixes


def _best_prefixes(prompts: Sequence[list[int]], members: list[int], branchings: int) -> list[Prefix]:
    """Puts sorted prompts all under their common prefix, or each branch under a longer one, whichever saves more."""
    first, last = prompts[members[0]], prompts[members[-1]]
    shared = sum(takewhile(bool, (ours == theirs for ours, theirs in zip(first, last, strict=False))))
    whole = Prefix(shared, members)
    if first == last or (shared and not branchings):
        return [whole]
    branches = groupby(members, key=lambda index: prompts[index][shared : shared + 1])
    apart = [group for _, own in branches for group in _best_prefixes(prompts, list(own), branchings - 1)]
    return [whole] if shared and whole.saved_tokens >= sum(each.saved_tokens for each in apart) else apart
