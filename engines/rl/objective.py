"""Puts a method's parts together: from rewards to advantages, and from log-probabilities to one loss."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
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
        self, rewards: torch.Tensor, groups: torch.Tensor, lengths: torch.Tensor, masked: torch.Tensor | int = 0
    ) -> "Advantages":
        """`lengths` counts the tokens that the model wrote, and `masked` the others, for the overlong penalty."""
        method = self._method
        if method.overlong_tokens:
            overlong = advantages.overlong_penalties(lengths + masked, method.max_new_tokens, method.overlong_tokens)
            rewards = rewards - method.overlong_penalty * overlong
        return Advantages(method, self._advantage, rewards, groups, lengths)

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
        _require_shape("loss", terms, {"token": len(logprobs)})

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


class Advantages:
    """Those of one batch. Every rank has each response's reward, and the KL penalties of its own tokens only."""

    def __init__(
        self,
        method: Method,
        function: Callable[[advantages.Outcomes], torch.Tensor],
        rewards: torch.Tensor,
        groups: torch.Tensor,
        lengths: torch.Tensor,
    ) -> None:
        self.lengths = lengths
        self._method = method
        self._function = function
        self._rewards = rewards
        self._groups = groups
        self._known = None if method.kl_in_reward else self._call(rewards, self._no_penalties())

    def may_be_nonzero(self) -> list[bool]:
        """For each response, as far as that is known before a reference model has scored it."""
        if self._known is None or self._method.teacher_coefficient:
            return [True] * len(self.lengths)
        if len(self._known) == len(self.lengths):
            return (self._known != 0).tolist()
        return [bool(each.any()) for each in self._known.split(self.lengths.tolist())]

    def of(self, own: advantages.OwnResponses, divergences: torch.Tensor) -> torch.Tensor:
        """One for each own token, as there is of `divergences`. All ranks must call it together."""
        if (result := self._known) is None:
            penalties = self._method.kl_in_reward * divergences
            rewards, of_all_tokens = self._rewards - own.sums(penalties), self._no_penalties()
            if self._function is advantages.batch_standardised:
                return advantages.standardised_returns(rewards, penalties, own)
            if "advantage" in self._method.user_functions:  # it is promised the whole batch's
                of_all_tokens = own.total(of_all_tokens.index_put_((own.places(),), penalties))
            result = self._call(rewards, of_all_tokens)
        return (own.for_each_token(result) if len(result) == len(self.lengths) else result[own.places()]).float()

    def _no_penalties(self) -> torch.Tensor:
        """numpy's zeros take no memory until they are written to."""
        return torch.from_numpy(np.zeros(int(self.lengths.sum()), np.float32))

    def _call(self, rewards: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
        result = self._function(advantages.Outcomes(rewards, self._groups, self.lengths, penalties))
        _require_shape("advantage", result, {"response": len(self.lengths), "token": len(penalties)})
        return result


def _require_shape(key: str, result: Any, counts: dict[str, int]) -> None:
    if not isinstance(result, torch.Tensor) or result.shape not in [(count,) for count in counts.values()]:
        got = f"a tensor of shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else repr(result)
        wanted = " or ".join(f"each {what} ({count})" for what, count in counts.items())
        raise InputError(f"`algorithm.{key}` returned {got}. It must return a tensor with a value for {wanted}.")
