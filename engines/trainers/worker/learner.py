"""The training step of RL and of SFT on any back end: advantages, the loss, and one or more optimizer updates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from reprise.artifacts.errors import EngineError
from reprise.engines.rl.losses import divergence, token_weights
from reprise.engines.rl.methods import Method
from reprise.engines.rl.objective import SUMS, LossInputs, Objective
from reprise.engines.rl.schedules import first_horizon, learning_rate
from reprise.engines.trainers.base import OldLogprobs, Progress
from reprise.engines.trainers.micro_batches import PromptGroup, loss_tokens, prefix_groups, prompt_groups
from reprise.engines.trainers.ops.packing import Packed
from reprise.engines.trainers.worker.engine import Engine, Loss

if TYPE_CHECKING:
    from reprise.artifacts.data.tokens.prompts import Prompt
    from reprise.artifacts.formats.rollouts import Sample
    from reprise.artifacts.recipe.sections.train import Train


class Learner:
    def __init__(self, engine: Engine, method: Method, train: Train) -> None:
        self._engine = engine
        self._method = method
        self._train = train
        self._objective = Objective(method)
        self.progress = Progress(horizon=first_horizon(train))

    def fine_tune(self, examples: Sequence[Prompt], time_share: float = 0.0) -> dict[str, float]:
        """The loss is the mean over the whole batch's tokens, however they are divided among passes and ranks."""
        tokens, rate = loss_tokens(examples), self._learning_rate(time_share)
        operations_before = self._engine.operations

        def loss(_: Packed, logprobs: torch.Tensor, entropy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            value = -logprobs.sum() / tokens
            own = {"loss": value, "entropy": entropy.sum() / tokens}
            return value, torch.stack([own.get(name, value.new_zeros(())).detach() for name in SUMS])

        result = self._update(prefix_groups(examples), loss, time_share) or {}
        return {
            **{name: value for name, value in result.items() if name in ("loss", "entropy") or name not in SUMS},
            "learning_rate": rate,
            "skipped_updates": self.progress.skipped,
            "trained_tokens": tokens,
            "operations/trainer": float(self._engine.operations - operations_before),
        }

    def step(
        self, samples: Sequence[Sample], old_logprobs: OldLogprobs | None = None, time_share: float = 0.0
    ) -> dict[str, float]:
        method, device, operations_before = self._method, self._engine.device, self._engine.operations
        lengths = torch.tensor([len(sample.logprobs) for sample in samples])
        generated = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
        parts = mini_batches(len(samples), self._train)

        reference, divergences = None, torch.zeros_like(generated)
        if method.needs_reference:
            reference = self._reference_logprobs(samples, len(generated))
            divergences = divergence(generated, reference.cpu(), method.kl_estimator)
        rewards, group_ids = (torch.tensor([getattr(each, name) for each in samples]) for name in ("reward", "group"))
        masked = torch.tensor([sample.inserted_tokens for sample in samples])
        advantages = self._objective.advantages(rewards, group_ids, lengths, divergences, masked)
        if reference is not None and method.teacher_coefficient:
            # In expectation, the gradient is then that of each next token's divergence from the teacher.
            advantages += method.teacher_coefficient * (reference.cpu() - generated)
        weights = torch.cat([token_weights(lengths[part], method) for part in parts]).repeat_interleave(lengths)

        # A response that cannot change the gradient gets no pass. It still counts in the weights.
        useful = [method.needs_every_response or bool(own.any()) for own in advantages.split(lengths.tolist())]
        first, *later = (prompt_groups(samples, [i for i in part if useful[i]] or part[:1]) for part in parts)
        generated = generated.to(device)
        inputs = later_inputs = LossInputs(generated, advantages.to(device), weights.to(device), reference, generated)
        if method.correction != "in_ratio":
            inputs = replace(inputs, old_logprobs=None)
            if later and not old_logprobs:
                old = self._engine.score([group for groups in later for group in groups], len(generated))
                later_inputs = replace(inputs, old_logprobs=old)

        rate = self._learning_rate(time_share)
        results = [self._update(first, self._policy_loss(inputs), time_share)]
        if later and old_logprobs:
            later_inputs = replace(inputs, old_logprobs=torch.tensor(old_logprobs(), device=device))
        results += [self._update(groups, self._policy_loss(later_inputs), time_share) for groups in later]
        metrics = self._means([result for result in results if result])
        metrics["operations/trainer"] = float(self._engine.operations - operations_before)
        return {"learning_rate": rate, "skipped_updates": self.progress.skipped, **metrics}

    def _reference_logprobs(self, samples: Sequence[Sample], tokens: int) -> torch.Tensor:
        if given := [logprob for sample in samples for logprob in sample.reference_logprobs or ()]:
            return torch.tensor(given, device=self._engine.device)
        return self._engine.score(prompt_groups(samples, range(len(samples)), replays=False), tokens, reference=True)

    def _learning_rate(self, time_share: float) -> float:
        progress, train = self.progress, self._train
        return learning_rate(progress.updates, train.updates_per_step, progress.horizon, train.optimizer, time_share)

    def _policy_loss(self, inputs: LossInputs) -> Loss:
        def loss(packed: Packed, logprobs: torch.Tensor, entropy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return self._objective.loss(logprobs, entropy, packed.response_lengths, inputs.at(packed.batch_indices))

        return loss

    def _update(self, groups: list[PromptGroup], loss: Loss, time_share: float) -> dict[str, float] | None:
        """Returns the update's metrics, or None if it was skipped because its loss or gradient was not finite."""
        sums, figures = self._engine.backward(groups, loss)
        result = dict(zip(SUMS, sums.tolist(), strict=True), **figures)
        rate, progress = self._learning_rate(time_share), self.progress
        progress.updates += 1
        if math.isfinite(result["grad_norm"]) and math.isfinite(result["loss"]):
            self._engine.update(rate)
            progress.skipped_in_a_row = 0
            return result
        progress.skipped += 1
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row >= self._train.max_skipped_updates:
            raise EngineError(
                f"{progress.skipped_in_a_row} updates in a row had no finite loss and gradient, and were skipped "
                "(`train.max_skipped_updates`). Lower `train.optimizer.learning_rate`, or check a loss of your own."
            )
        return None

    def _means(self, updates: list[dict[str, float]]) -> dict[str, float]:
        if not updates:
            return {}
        totals = {name: sum(update[name] for update in updates) for name in updates[0]}
        tokens = totals.pop("tokens")
        if not self._method.needs_reference:
            del totals["kl"]
        if self._method.correction not in ("truncate", "mask"):
            del totals["out_of_bounds"]
        counts = {name: tokens if name in SUMS and name != "loss" else len(updates) for name in totals}
        return {"trained_tokens": tokens, **{name: total / counts[name] for name, total in totals.items()}}


def mini_batches(responses: int, train: Train) -> list[list[int]]:
    """The indices of the responses in each update of a step. If some rewards failed, the mini-batches are smaller."""
    return [part.tolist() for part in torch.arange(responses).tensor_split(min(train.updates_per_step, responses))]
