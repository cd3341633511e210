"""Runs a model over a batch: what is the same on every back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from reprise.engines.models.config import read_model_config
from reprise.engines.models.flops import Work
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.micro_batches import PromptGroup, Response, partition_micro_batches
from reprise.engines.trainers.packing import Packed, pack
from reprise.engines.trainers.routing import Routing

Finish = Callable[[Packed, torch.Tensor, torch.Tensor], torch.Tensor]
"""From a row, its log-probabilities and its entropy, to its loss."""
Scores = tuple[torch.Tensor, torch.Tensor]


class ForwardBackward(ABC):
    def __init__(
        self, settings: TrainerSettings, device: torch.device, copy: int, counts: bool, routing: Routing | None = None
    ) -> None:
        """This rank belongs to that `copy` of the model. Of the ranks with the same results, only one `counts`."""
        self._model_config = read_model_config(settings.model)
        self._settings = settings
        self._device = device
        self._copy = copy
        self._counts = counts
        self.routing = routing or Routing(self._model_config, device)
        self.operations = 0
        """Of all ranks, so far."""

    @abstractmethod
    def _run(self, rows: Iterator[Packed], count: int, finish: Finish, temperature: float) -> None: ...

    @torch.no_grad()
    def score(self, trees: Sequence[PromptGroup], tokens: int, temperature: float | None = None) -> torch.Tensor:
        everything = torch.zeros(tokens, device=self._device)

        def keep(packed: Packed, logprobs: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            everything[packed.places] = logprobs
            return logprobs.new_zeros(())

        self.run(trees, keep, temperature or self._settings.temperature)
        return self.total(everything)

    def score_text(self, token_ids: Sequence[int]) -> list[float]:
        first, *rest = token_ids
        return self.score([PromptGroup([first], [Response(rest, 0)])], len(rest), temperature=1.0).tolist()

    def run(self, trees: Sequence[PromptGroup], finish: Finish, temperature: float) -> None:
        """Goes backward too, if gradients are on. Only the last stage calls `finish`."""
        train, layout = self._settings.train, self._settings.train.parallel
        if self._model_config.unshareable or not train.share_prompts:
            trees = [each for tree in trees for each in tree.unshared()]
        shares = partition_micro_batches(
            trees, 0 if self._model_config.unpackable else train.micro_batch_tokens * layout.context, layout.copies
        )
        work = sum((tree.work for share in shares for row in share for tree in row), Work())
        # Going backward, each product has two gradients, or one if its weight is frozen.
        products = 1 if not torch.is_grad_enabled() else 2 if train.lora.rank else 3
        self.operations += products * work.operations(self._model_config)
        rows = (pack(row, layout.tensor * layout.context, self._device) for row in shares[self._copy])
        self._run(rows, len(shares[self._copy]), finish, temperature)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Over the copies of the model."""
        if not self._counts:
            values.zero_()
        dist.all_reduce(values)
        return values


def own_part(packed: Packed, context: dist.ProcessGroup) -> slice:
    """The tokens of the row that this context-parallel rank has."""
    size = len(packed.token_ids) // context.size()
    return slice(size * context.rank(), size * (1 + context.rank()))


def score_row(
    packed: Packed,
    states: torch.Tensor,
    score: Callable[[torch.Tensor, torch.Tensor], Scores],
    context: dist.ProcessGroup,
) -> Scores:
    """Every context-parallel rank gets the whole row's scores, as a loss may need, with gradients for its own."""
    part = own_part(packed, context)
    own = (packed.scored >= part.start) & (packed.scored < part.stop)

    def whole(values: torch.Tensor) -> torch.Tensor:
        if context.size() == 1:
            return values
        everybodys = values.new_zeros(len(own)).masked_scatter(own, values.detach())
        dist.all_reduce(everybodys, group=context)
        return everybodys.masked_scatter(own, values)

    logprobs, entropy = score(states[packed.scored[own] - part.start], packed.targets[own])
    return whole(logprobs), whole(entropy)
