"""The training step of RL and of SFT on any back end: advantages, the loss, and one or more optimizer updates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING

import torch

from reprise.artifacts.errors import EngineError
from reprise.engines.rl.advantages import OwnResponses
from reprise.engines.rl.losses import divergence, token_weights
from reprise.engines.rl.methods import Method
from reprise.engines.rl.objective import SUMS, LossInputs, Objective
from reprise.engines.rl.schedules import first_horizon, learning_rate
from reprise.engines.trainers.base import Progress
from reprise.engines.trainers.micro_batches import PromptGroup, prefix_groups, prompt_groups
from reprise.engines.trainers.ops.packing import Packed
from reprise.engines.trainers.shares import Outline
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

    def fine_tune(self, examples: Sequence[Prompt], tokens: int, time_share: float = 0.0) -> dict[str, float]:
        """The loss is the mean over the whole batch's `tokens`, however they are divided among passes and ranks."""
        rate = self._learning_rate(time_share)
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

    def plan(self, outline: Outline) -> list[list[int]]:
        """Begins an RL step. Gives the responses that each of its updates passes over."""
        columns = outline.rewards, outline.groups, outline.lengths, outline.inserted
        self._advantages = self._objective.advantages(*map(torch.tensor, columns))
        lengths = self._advantages.lengths
        # If some rewards failed, the mini-batches are smaller.
        parts = torch.arange(len(lengths)).tensor_split(min(self._train.updates_per_step, len(lengths)))
        self._weights = torch.cat([token_weights(lengths[part], self._method) for part in parts])
        # A response that cannot change the gradient gets no pass. It still counts in the weights.
        useful = [True] * len(lengths) if self._method.needs_every_response else self._advantages.may_be_nonzero()
        return [[index for index in part.tolist() if useful[index]] or part[:1].tolist() for part in parts]

    def step(
        self,
        updates: Sequence[Sequence[int]],
        samples: Sequence[Sample],
        old_logprobs: Callable[[], list[float]] | None = None,
        time_share: float = 0.0,
    ) -> dict[str, float]:
        """Makes the planned step, with this rank's responses of each update, which are `samples`.

        `old_logprobs` waits for those after the first update, if other devices compute them.
        """
        method, device, operations_before = self._method, self._engine.device, self._engine.operations
        own = OwnResponses(
            torch.tensor(list(chain(*updates)), dtype=torch.int64), self._advantages.lengths, self._total
        )
        generated = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])

        reference, divergences = None, torch.zeros_like(generated)
        if method.needs_reference:
            reference = self._reference_logprobs(samples, len(generated))
            divergences = divergence(generated, reference.cpu(), method.kl_estimator)
        advantages, weights = self._advantages.of(own, divergences), own.for_each_token(self._weights)
        if reference is not None and method.teacher_coefficient:
            # In expectation, the gradient is then that of each next token's divergence from the teacher.
            advantages += method.teacher_coefficient * (reference.cpu() - generated)

        starts = accumulate(map(len, updates), initial=0)
        first, *later = (prompt_groups(samples, range(start, stop)) for start, stop in pairwise(starts))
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
            given = torch.tensor(old_logprobs(), device=device)
            later_inputs = replace(inputs, old_logprobs=torch.cat([generated[: len(generated) - len(given)], given]))
        results += [self._update(groups, self._policy_loss(later_inputs), time_share) for groups in later]
        metrics = self._means([result for result in results if result])
        metrics["operations/trainer"] = float(self._engine.operations - operations_before)
        return {"learning_rate": rate, "skipped_updates": self.progress.skipped, **metrics}

    def _reference_logprobs(self, samples: Sequence[Sample], tokens: int) -> torch.Tensor:
        given = [logprob for sample in samples for logprob in sample.reference_logprobs or ()]
        if self._total(torch.tensor([float(bool(given))])):  # a rank without responses could not tell alone
            return torch.tensor(given, device=self._engine.device)
        return self._engine.score(prompt_groups(samples, range(len(samples)), replays=False), tokens, reference=True)

    def _total(self, values: torch.Tensor) -> torch.Tensor:
        return self._engine.forward_backward.total(values.to(self._engine.device)).cpu()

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
