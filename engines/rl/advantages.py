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


@dataclass(frozen=True)
class OwnResponses:
    """The responses of a batch whose tokens one data-parallel rank has."""

    indices: torch.Tensor
    all_lengths: torch.Tensor
    """Of every response of the batch."""
    total: Callable[[torch.Tensor], torch.Tensor]
    """Sums a tensor over the data-parallel ranks."""

    def for_each_token(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each response of the batch, to one for each own token."""
        return values[self.indices].repeat_interleave(self.all_lengths[self.indices])

    def split(self, values: torch.Tensor) -> list[torch.Tensor]:
        return list(values.split(self.all_lengths[self.indices].tolist())) if len(self.indices) else []

    def sums(self, values: torch.Tensor) -> torch.Tensor:
        """From each rank's values for its own tokens, to their sum for each response of the batch."""
        sums = torch.zeros(len(self.all_lengths))
        sums[self.indices] = torch.tensor([float(own.sum()) for own in self.split(values)])
        return self.total(sums)

    def places(self) -> torch.Tensor:
        """Where the own tokens are among those of the batch."""
        lengths = self.all_lengths[self.indices]
        shifts = self.all_lengths.cumsum(0)[self.indices] - lengths.cumsum(0)
        return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)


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
    """REINFORCE++ (Hu et al., 2025) without a KL penalty: the reward, standardised over the batch's tokens."""
    mean, spread = _mean_and_spread(outcomes.rewards, outcomes.lengths)
    return (outcomes.rewards - mean) / spread


def standardised_returns(rewards: torch.Tensor, penalties: torch.Tensor, own: OwnResponses) -> torch.Tensor:
    """REINFORCE++ with one: what is still to be earned from each own token on, standardised in the same way."""
    paid = torch.cat([penalties[:0], *(each.cumsum(0) - each for each in own.split(penalties))])
    means = own.sums(paid) / own.all_lengths
    squares = own.sums((paid - own.for_each_token(means)).square())
    mean, spread = _mean_and_spread(rewards + means, own.all_lengths, float(squares.sum()))
    return (own.for_each_token(rewards) + paid - mean) / spread


def nothing(outcomes: Outcomes) -> torch.Tensor:
    """For distillation (Agarwal et al., 2024), where all of an advantage is the teacher's."""
    return torch.zeros_like(outcomes.rewards)


def overlong_penalties(lengths: torch.Tensor, limit: int, buffer: int) -> torch.Tensor:
    """DAPO (Yu et al., 2025): 0 until `buffer` tokens before the limit, then rising evenly to 1."""
    return ((lengths - (limit - buffer)) / buffer).clamp(0, 1)


def _standard_scores(values: torch.Tensor) -> torch.Tensor:
    return (values - values.mean()) / (values.std() + _EPSILON)


def _mean_and_spread(means: torch.Tensor, lengths: torch.Tensor, squares: float = 0.0) -> tuple[float, float]:
    """Of all tokens, from each response's mean and the summed squares of the tokens' distances from those.

    In float64, the mean of equal values does not round, so they get exactly 0.
    """
    means, tokens = means.double(), int(lengths.sum())
    mean = float((means * lengths).sum()) / tokens
    squares += float(((means - mean).square() * lengths).sum())
    return mean, (squares / max(1, tokens - 1)) ** 0.5 + _EPSILON


def _by_group(outcomes: Outcomes, compare: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    advantages, (groups, order) = torch.zeros_like(outcomes.rewards), outcomes.groups.sort(stable=True)
    for members in order.split(groups.unique_consecutive(return_counts=True)[1].tolist()):
        advantages[members] = _unless_equal(outcomes.rewards[members], compare)
    return advantages


def _unless_equal(values: torch.Tensor, compare: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Equal values must give exactly 0: their mean can round, and a quotient would magnify that."""
    return torch.zeros_like(values) if values.min() == values.max() else compare(values)
