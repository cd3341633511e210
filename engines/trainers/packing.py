"""Lays a micro-batch out as one row without padding, in which the answers to a prompt share its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from reprise.engines.trainers.micro_batches import PromptGroup


@dataclass(frozen=True)
class Packed:
    """One row of tokens, in segments. A segment attends to its prefix, if it has one, and to itself."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    lengths: list[int]
    prefixes: list[int | None]
    scored: torch.Tensor
    """Where in the row an answer's token is predicted."""
    targets: torch.Tensor
    """That token."""
    places: torch.Tensor
    """Where that token lies among those of all the batch's answers."""
    response_lengths: list[int]
    trees: Sequence[PromptGroup] = ()
    experts: torch.Tensor | None = None
    """For each token, the experts that the generator chose, layer after layer."""


def pack(trees: Sequence[PromptGroup], multiple: int, device: torch.device) -> Packed:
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

    def tensor(values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=device)

    for tree in trees:
        shared = add_segment(tree.prompt[:-1])
        for answer in tree.answers:
            scored.extend(len(token_ids) + place for place in answer.written)
            add_segment(tree.prompt[-1:] + answer.token_ids[:-1], shared)
    # The ranks that share the row get equal parts of it, and none gets nothing.
    add_segment([0] * (-len(token_ids) % multiple if token_ids else multiple))

    answers = [answer for tree in trees for answer in tree.answers]
    return Packed(
        token_ids=tensor(token_ids),
        positions=tensor(positions),
        lengths=lengths,
        prefixes=prefixes,
        scored=tensor(scored),
        targets=tensor([answer.token_ids[place] for answer in answers for place in answer.written]),
        places=tensor([answer.start + place for answer in answers for place in range(len(answer.written))]),
        response_lengths=[len(answer.written) for answer in answers],
        trees=trees,
        experts=_experts_of(trees, len(token_ids)).to(device) if answers and answers[0].experts else None,
    )


def _experts_of(trees: Sequence[PromptGroup], tokens: int) -> torch.Tensor:
    pieces = []
    for tree in trees:
        shared = len(tree.prompt) - 1
        rows = [
            torch.frombuffer(bytearray(answer.experts or b""), dtype=torch.int16).view(
                shared + len(answer.token_ids), -1
            )
            for answer in tree.answers
        ]
        pieces += [rows[0][:shared], *(each[shared:] for each in rows)]
    return torch.cat([*pieces, pieces[-1][-1:].expand(tokens - sum(map(len, pieces)), -1)])
