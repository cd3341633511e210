"""Policy losses, as pure functions of tensors with one entry per token."""

from typing import NamedTuple

import torch

from reprise.artifacts.recipe.schema import Algorithm


class TokenLosses(NamedTuple):
    losses: torch.Tensor
    clipped: torch.Tensor


def clipped_surrogate(
    logprobs: torch.Tensor, behaviour_logprobs: torch.Tensor, advantages: torch.Tensor, algorithm: Algorithm
) -> TokenLosses:
    """The PPO objective that GRPO uses, negated. The ratio is to the policy that sampled the token."""
    ratio = (logprobs - behaviour_logprobs).exp()
    plain = -ratio * advantages
    bounded = -ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high) * advantages
    return TokenLosses(torch.maximum(plain, bounded), bounded > plain)


def token_weights(lengths: torch.Tensor, algorithm: Algorithm) -> torch.Tensor:
    """The weight of each token of each answer. Fixed for the whole batch, so no way of cutting it matters."""
    if algorithm.loss_average == "token":
        return torch.full(lengths.shape, 1 / int(lengths.sum()))
    return 1 / (lengths * len(lengths))
