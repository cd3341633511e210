"""Advantages, as pure functions of rewards."""

import torch

_EPSILON = 1e-6


def group_relative(rewards: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """GRPO (Shao et al., 2024): each reward's distance from its group's mean, in standard deviations."""
    advantages = torch.zeros_like(rewards)
    for group in groups.unique():
        members = groups == group
        own = rewards[members]
        # Equal rewards must give exactly 0: their mean can round, and the quotient would magnify that.
        if own.min() < own.max():
            advantages[members] = (own - own.mean()) / (own.std() + _EPSILON)
    return advantages
