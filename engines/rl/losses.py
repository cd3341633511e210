"""The policy losses (PPO, GSPO, CISPO), the KL estimators and importance sampling (TIS), as functions of tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from reprise.engines.rl.methods import Method

if TYPE_CHECKING:
    from reprise.artifacts.recipe.sections.algorithm import Estimator

# An infinite ratio would make even a clipped token's gradient NaN.
_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tokens:
    """The tokens of some whole responses, response after response. The first two fields have gradients."""

    logprobs: torch.Tensor
    """Of each token, under the policy that is being trained."""
    entropy: torch.Tensor
    """Of the policy's distribution at each token."""
    old_logprobs: torch.Tensor
    """Of each token, under the old policy: the denominator of PPO's ratio."""
    advantages: torch.Tensor
    """One for each token."""
    lengths: list[int]
    """How many of the tokens each response has."""


class TokenLosses(NamedTuple):
    losses: torch.Tensor
    clipped: torch.Tensor


def ppo(tokens: Tokens, method: Method) -> TokenLosses:
    """The clipped objective of PPO, GRPO and DAPO, negated."""
    return _clipped(_exp(tokens.logprobs - tokens.old_logprobs), tokens.advantages, method)


def gspo(tokens: Tokens, method: Method) -> TokenLosses:
    """GSPO (Zheng et al., 2025): the ratio is the geometric mean over the response. This is its token-wise form."""
    log_ratios = (tokens.logprobs - tokens.old_logprobs).detach().split(tokens.lengths)
    means = torch.cat([own.mean().expand_as(own) for own in log_ratios])
    return _clipped(_exp(means + (tokens.logprobs - tokens.logprobs.detach())), tokens.advantages, method)


def cispo(tokens: Tokens, method: Method) -> TokenLosses:
    """CISPO (MiniMax, 2025): the ratio is a clipped weight, so every token keeps a gradient."""
    ratio = _exp(tokens.logprobs - tokens.old_logprobs).detach()
    weight = ratio.clamp(1 - method.clip_low, 1 + method.clip_high)
    return TokenLosses(-weight * tokens.advantages * tokens.logprobs, weight != ratio)


def divergence(logprobs: torch.Tensor, reference_logprobs: torch.Tensor, estimator: Estimator) -> torch.Tensor:
    """Estimates of KL(policy ‖ reference) from tokens that the policy sampled (Schulman, 2020)."""
    log_ratio = reference_logprobs - logprobs
    if estimator == "k1":
        return -log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def importance_weights(
    old_logprobs: torch.Tensor, generator_logprobs: torch.Tensor, lengths: list[int], method: Method
) -> tuple[torch.Tensor, torch.Tensor]:
    """Truncated or masked importance sampling (TIS, MIS), for the mismatch between the generator and the trainer.

    Gives each token's weight, and whether its ratio was out of bounds.
    """
    log_ratio = old_logprobs - generator_logprobs
    if method.correction_level == "sequence":
        log_ratio = torch.cat([own.sum().expand_as(own) for own in log_ratio.split(lengths)])
    ratio = _exp(log_ratio)
    truncated = ratio.clamp(method.correction_low, method.correction_high)
    outside = truncated != ratio
    return (truncated.masked_fill(outside, 0) if method.correction == "mask" else truncated), outside


def token_weights(lengths: torch.Tensor, method: Method) -> torch.Tensor:
    """Loss aggregation: the weight of each response's tokens in one update, whatever its micro-batches are."""
    if method.loss_average == "sequence":
        return 1 / (lengths * len(lengths))
    tokens = int(lengths.sum()) if method.loss_average == "token" else method.max_new_tokens * len(lengths)
    return torch.full(lengths.shape, 1 / tokens)


def _exp(log_ratio: torch.Tensor) -> torch.Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def _clipped(ratio: torch.Tensor, advantages: torch.Tensor, method: Method) -> TokenLosses:
    plain = -ratio * advantages
    bounded = -ratio.clamp(1 - method.clip_low, 1 + method.clip_high) * advantages
    losses = torch.where(bounded > plain, bounded, plain)
    if method.dual_clip:  # Ye et al., 2020
        losses = torch.where((advantages < 0) & (ratio > method.dual_clip), -method.dual_clip * advantages, losses)
    return TokenLosses(losses, losses != plain)
