"""Advantages, as pure functions of a batch's rewards. Each gives one value for a response, or one for a token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

_EPSILON = 1e-6


@dataclass(frozen=True)
class Outcomes:
    """The responses of a whole batch."""

    rewards: torch.Tensor
    """For each response, less its penalties for length and KL."""
    groups: torch.Tensor
    """Responses with the same number are to the same prompt."""
    lengths: torch.Tensor
    """How many tokens of each response carry loss."""
    penalties: torch.Tensor
    """For each token, response after response: its part of the KL penalty."""


def centred(outcomes: Outcomes) -> torch.Tensor:
    """Dr. GRPO (Liu et al., 2025): each reward's distance from its group's mean."""
    return _by_group(outcomes, lambda own: own - own.mean())


def standardised(outcomes: Outcomes) -> torch.Tensor:
    """GRPO (Shao et al., 2024): that distance, in standard deviations."""
    return _by_group(outcomes, _standard_scores)


def leave_one_out(outcomes: Outcomes) -> torch.Tensor:
    """RLOO (Ahmadian et al., 2024): the distance from the mean of the group's other responses."""
    return _by_group(outcomes, lambda own: own - (own.sum() - own) / (len(own) - 1))


def batch_standardised(outcomes: Outcomes) -> torch.Tensor:
    """REINFORCE++ (Hu et al., 2025): what is still to be earned from each token on, standardised over the batch."""
    paid = torch.cat([own.cumsum(0) - own for own in outcomes.penalties.split(outcomes.lengths.tolist())])
    return _unless_equal(outcomes.rewards.repeat_interleave(outcomes.lengths) + paid, _standard_scores)


def nothing(outcomes: Outcomes) -> torch.Tensor:
    """For distillation (Agarwal et al., 2024), where all of an advantage is the teacher's."""
    return torch.zeros_like(outcomes.rewards)


def overlong_penalties(lengths: torch.Tensor, limit: int, buffer: int) -> torch.Tensor:
    """DAPO (Yu et al., 2025): 0 until `buffer` tokens before the limit, then rising evenly to 1."""
    return ((lengths - (limit - buffer)) / buffer).clamp(0, 1)


def _standard_scores(values: torch.Tensor) -> torch.Tensor:
    return (values - values.mean()) / (values.std() + _EPSILON)


def _by_group(outcomes: Outcomes, compare: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    advantages = torch.zeros_like(outcomes.rewards)
    for group in outcomes.groups.unique():
        members = outcomes.groups == group
        advantages[members] = _unless_equal(outcomes.rewards[members], compare)
    return advantages


def _unless_equal(values: torch.Tensor, compare: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Equal values must give exactly 0: their mean can round, and a quotient would magnify that."""
    return torch.zeros_like(values) if values.min() == values.max() else compare(values)
