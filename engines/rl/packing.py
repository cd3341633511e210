"""Cuts a batch into micro-batches without padding, in which the answers to a prompt share its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import pyarrow as pa
import torch

from reprise.artifacts.recipe.schema import Algorithm
from reprise.artifacts.rollouts import from_table
from reprise.engines.rl.advantages import group_relative
from reprise.engines.rl.losses import token_weights


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    behaviour_logprobs: list[float]
    advantage: float = 0.0
    weight: float = 0.0


@dataclass(frozen=True)
class Tree:
    """A prompt with some of its answers."""

    prompt: list[int]
    answers: list[Answer]

    @property
    def tokens(self) -> int:
        return len(self.prompt) - 1 + sum(len(answer.token_ids) for answer in self.answers)


@dataclass(frozen=True)
class Packed:
    """One row of tokens, in segments. A segment attends to its prefix, if it has one, and to itself."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    lengths: list[int]
    prefixes: list[int | None]
    scored: torch.Tensor
    """Where in the row an answer's token is predicted. The tensors below have one entry for each."""
    targets: torch.Tensor
    behaviour_logprobs: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor


def trees_to_train(batch: pa.Table, algorithm: Algorithm) -> list[Tree]:
    """Leaves out answers without an advantage, which cannot change the gradient, unless all are so."""
    samples = from_table(batch)
    rewards, groups = (torch.tensor(batch[name].to_pylist()) for name in ("reward", "group"))
    advantages = group_relative(rewards, groups).tolist()
    weights = token_weights(torch.tensor([len(sample.response_ids) for sample in samples]), algorithm).tolist()
    useful = [index for index, advantage in enumerate(advantages) if advantage] or [0]
    return [
        Tree(prompt, [Answer(samples[i].response_ids, samples[i].logprobs, advantages[i], weights[i]) for i in members])
        for prompt, members in groupby(useful, key=lambda index: samples[index].prompt_ids)
    ]


def share_of_rank(trees: Sequence[Tree], budget: int, rank: int, ranks: int) -> list[list[Tree]]:
    """This rank's micro-batches. One is over the budget only if a single answer is."""
    fair = -(-sum(tree.tokens for tree in trees) // ranks)
    pieces = [piece for tree in trees for piece in _split(tree, min(budget, fair))]
    shares: list[list[Tree]] = [[] for _ in range(ranks)]
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        min(shares, key=_tokens).append(piece)
    # A rank with nothing to train on must still take part in the collectives.
    idle = Tree(trees[0].prompt[:1], [Answer(trees[0].prompt[:1], [0.0])])

    micro_batches: list[list[Tree]] = []
    for piece in shares[rank] or [idle]:
        with_room = next((each for each in micro_batches if _tokens(each) + piece.tokens <= budget), None)
        if with_room is None:
            micro_batches.append([piece])
        else:
            with_room.append(piece)
    return micro_batches


def _tokens(trees: Sequence[Tree]) -> int:
    return sum(tree.tokens for tree in trees)


def _split(tree: Tree, budget: int) -> list[Tree]:
    pieces = [replace(tree, answers=[])]
    for answer in tree.answers:
        if pieces[-1].answers and pieces[-1].tokens + len(answer.token_ids) > budget:
            pieces.append(replace(tree, answers=[]))
        pieces[-1].answers.append(answer)
    return pieces


def pack(trees: Sequence[Tree], multiple: int, device: torch.device) -> Packed:
    """Each answer's segment starts with the prompt's last token, so it predicts exactly its own tokens."""
    token_ids: list[int] = []
    positions: list[int] = []
    lengths: list[int] = []
    prefixes: list[int | None] = []
    scored: list[int] = []

    def add_segment(ids: list[int], prefix: int | None = None) -> int | None:
        if not ids:
            return None
        first = 0 if prefix is None else lengths[prefix]
        token_ids.extend(ids)
        positions.extend(range(first, first + len(ids)))
        lengths.append(len(ids))
        prefixes.append(prefix)
        return len(lengths) - 1

    for tree in trees:
        shared = add_segment(tree.prompt[:-1])
        for answer in tree.answers:
            scored.extend(range(len(token_ids), len(token_ids) + len(answer.token_ids)))
            add_segment(tree.prompt[-1:] + answer.token_ids[:-1], shared)
    add_segment([0] * (-len(token_ids) % multiple))

    answers = [answer for tree in trees for answer in tree.answers]
    return Packed(
        token_ids=torch.tensor(token_ids, device=device),
        positions=torch.tensor(positions, device=device),
        lengths=lengths,
        prefixes=prefixes,
        scored=torch.tensor(scored, device=device),
        targets=torch.tensor([token for answer in answers for token in answer.token_ids], device=device),
        behaviour_logprobs=torch.tensor([p for answer in answers for p in answer.behaviour_logprobs], device=device),
        advantages=torch.tensor([answer.advantage for answer in answers for _ in answer.token_ids], device=device),
        weights=torch.tensor([answer.weight for answer in answers for _ in answer.token_ids], device=device),
    )
