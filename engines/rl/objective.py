"""Puts a method's parts together: from rewards to advantages, and from log-probabilities to one loss."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.user_code import UserFunction
from reprise.engines.rl import advantages, losses
from reprise.engines.rl.methods import Method

SUMS = ("loss", "tokens", "entropy", "clip_share", "logprob_gap", "kl", "out_of_bounds")


@dataclass(frozen=True)
class LossInputs:
    """What is known of each token before an update."""

    generator_logprobs: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    reference_logprobs: torch.Tensor | None
    old_logprobs: torch.Tensor | None
    """None while the weights are still the old ones, so that the training pass gives them."""

    def at(self, places: torch.Tensor) -> "LossInputs":
        columns: list[Any] = [None if column is None else column[places] for column in vars(self).values()]
        return LossInputs(*columns)


class Objective:
    def __init__(self, method: Method) -> None:
        self._method = method
        self._advantage = self._find("advantage", advantages)
        self._loss = self._find("loss", losses)

    def advantages(
        self,
        rewards: torch.Tensor,
        groups: torch.Tensor,
        lengths: torch.Tensor,
        divergences: torch.Tensor,
        masked: torch.Tensor | int = 0,
    ) -> torch.Tensor:
        """One for each token that the model wrote. `masked` counts the other tokens, for the overlong penalty."""
        method = self._method
        penalties = (method.kl_coefficient - method.kl_in_loss) * divergences
        rewards = rewards - torch.stack([own.sum() for own in penalties.split(lengths.tolist())])
        if method.overlong_tokens:
            overlong = advantages.overlong_penalties(lengths + masked, method.max_new_tokens, method.overlong_tokens)
            rewards = rewards - method.overlong_penalty * overlong
        result = self._advantage(advantages.Outcomes(rewards, groups, lengths, penalties))
        self._require_shape("advantage", result, {"response": len(lengths), "token": len(penalties)})
        return (result.repeat_interleave(lengths) if len(result) == len(lengths) else result).float()

    def loss(
        self, logprobs: torch.Tensor, entropy: torch.Tensor, lengths: list[int], inputs: LossInputs
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """These responses' part of the update's loss, and of each of the metrics in SUMS."""
        method = self._method
        if not lengths:
            return logprobs.sum(), logprobs.new_zeros(len(SUMS))
        old_logprobs = logprobs.detach() if inputs.old_logprobs is None else inputs.old_logprobs
        result = self._loss(losses.Tokens(logprobs, entropy, old_logprobs, inputs.advantages, lengths), method)
        kl = outside = nothing = torch.zeros_like(old_logprobs)
        terms, clipped = result if isinstance(result, losses.TokenLosses) else (result, nothing)
        self._require_shape("loss", terms, {"token": len(logprobs)})

        if method.correction in ("truncate", "mask"):
            importance, outside = losses.importance_weights(old_logprobs, inputs.generator_logprobs, lengths, method)
            terms = terms * importance
        if inputs.reference_logprobs is not None:
            kl = losses.divergence(logprobs, inputs.reference_logprobs, method.kl_estimator)
        if method.kl_in_loss:
            terms = terms + method.kl_in_loss * kl
        if method.entropy_bonus:
            terms = terms - method.entropy_bonus * entropy
        weighted = terms * inputs.weights
        gap = (logprobs - inputs.generator_logprobs).abs()
        columns = [weighted, torch.ones_like(gap), entropy, clipped, gap, kl, outside]
        return weighted.sum(), torch.stack([column.detach().float().sum() for column in columns])

    def _find(self, key: str, built_in: ModuleType) -> Callable[..., Any]:
        name = getattr(self._method, key)
        return UserFunction.parse(name).load() if key in self._method.user_functions else getattr(built_in, name)

    @staticmethod
    def _require_shape(key: str, result: Any, counts: dict[str, int]) -> None:
        if not isinstance(result, torch.Tensor) or result.shape not in [(count,) for count in counts.values()]:
            got = f"a tensor of shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else repr(result)
            wanted = " or ".join(f"each {what} ({count})" for what, count in counts.items())
            raise InputError(f"`algorithm.{key}` returned {got}. It must return a tensor with a value for {wanted}.")
