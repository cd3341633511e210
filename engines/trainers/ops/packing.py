"""Sequence packing: lays a micro-batch out as one row without padding, in which responses share their prompt."""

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
    """Where in the row a response's token is predicted."""
    targets: torch.Tensor
    """That token."""
    batch_indices: torch.Tensor
    """The index of that token among the scored tokens of the rank's share."""
    response_lengths: list[int]
    groups: Sequence[PromptGroup] = ()
    experts: torch.Tensor | None = None
    """For each token, the experts that the generator chose, layer after layer."""


def pack(groups: Sequence[PromptGroup], multiple: int, device: torch.device) -> Packed:
    """Each response's segment starts with the prompt's last token, so it predicts exactly its own tokens."""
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

    for group in groups:
        shared = add_segment(group.prompt[:-1])
        for response in group.responses:
            scored.extend(len(token_ids) + index for index in response.scored)
            add_segment(group.prompt[-1:] + response.token_ids[:-1], shared)
    # The ranks that share the row get equal parts of it, and none gets nothing.
    add_segment([0] * (-len(token_ids) % multiple if token_ids else multiple))

    responses = [response for group in groups for response in group.responses]
    return Packed(
        token_ids=tensor(token_ids),
        positions=tensor(positions),
        lengths=lengths,
        prefixes=prefixes,
        scored=tensor(scored),
        targets=tensor([response.token_ids[index] for response in responses for index in response.scored]),
        batch_indices=tensor(
            [response.start + index for response in responses for index in range(len(response.scored))]
        ),
        response_lengths=[len(response.scored) for response in responses],
        groups=groups,
        experts=_experts_of(groups, len(token_ids)).to(device) if responses and responses[0].experts else None,
    )


def _experts_of(groups: Sequence[PromptGroup], tokens: int) -> torch.Tensor:
    pieces = []
    for group in groups:
        shared = len(group.prompt) - 1
        rows = [
            torch.frombuffer(bytearray(response.experts or b""), dtype=torch.int16).view(
                shared + len(response.token_ids), -1
            )
            for response in group.responses
        ]
        pieces += [rows[0][:shared], *(each[shared:] for each in rows)]
    return torch.cat([*pieces, pieces[-1][-1:].expand(tokens - sum(map(len, pieces)), -1)])
