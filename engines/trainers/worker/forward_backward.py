"""The forward and backward passes over a batch, micro-batch by micro-batch: the part that back ends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from reprise.artifacts.errors import EngineError
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.config import read_model_config
from reprise.engines.models.flops import Work
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.micro_batches import PromptGroup, Response, partition_micro_batches
from reprise.engines.trainers.ops.packing import Packed, pack

Finish = Callable[[Packed, torch.Tensor, torch.Tensor], torch.Tensor]
"""From a row, its log-probabilities and its entropy, to its loss."""
Scores = tuple[torch.Tensor, torch.Tensor]


class Routing:
    """Counts the tokens that go to each expert, and holds the generator's choices for routing replay."""

    def __init__(self, model: ModelConfig, device: torch.device) -> None:
        self._layers = model.layers
        self._loads = torch.zeros(model.layers, model.experts.count if model.experts else 0, device=device)
        self.replayed: torch.Tensor | None = None
        """For this rank's tokens of the row that is being computed, as `Packed.experts` has them."""

    def replayed_in(self, layer: int) -> torch.Tensor | None:
        return None if self.replayed is None else self.replayed.unflatten(1, (self._layers, -1))[:, layer].long()

    def count(self, layer: int, tokens_of_each_expert: torch.Tensor) -> None:
        self._loads[layer] += tokens_of_each_expert

    def reset(self) -> None:
        self._loads.zero_()

    def balance(self) -> dict[str, float]:
        """Since the reset, over all ranks. A layer that is computed twice keeps its proportions."""
        if not self._loads.numel():
            return {}
        dist.all_reduce(self._loads)
        if not len(loads := self._loads[self._loads.any(dim=1)]):
            return {}
        return {
            "experts/imbalance": float((loads.amax(dim=1) / loads.mean(dim=1)).mean()),
            "experts/unused": float((loads == 0).float().mean()),
        }


class ForwardBackward(ABC):
    def __init__(
        self,
        settings: TrainerSettings,
        device: torch.device,
        data_rank: int,
        counts: bool,
        routing: Routing | None = None,
    ) -> None:
        """`data_rank` is this rank's data-parallel index. Of the ranks with the same results, only one `counts`."""
        self._config = read_model_config(settings.model)
        self._settings = settings
        self._device = device
        self._data_rank = data_rank
        self._counts = counts
        self.routing = routing or Routing(self._config, device)
        self.operations = 0
        """The floating-point operations of all ranks so far."""

    @abstractmethod
    def _run(self, rows: Iterator[Packed], count: int, finish: Finish, temperature: float) -> None: ...

    @torch.no_grad()
    def score(self, groups: Sequence[PromptGroup], tokens: int, temperature: float | None = None) -> torch.Tensor:
        everything = torch.zeros(tokens, device=self._device)

        def keep(packed: Packed, logprobs: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            everything[packed.batch_indices] = logprobs
            return logprobs.new_zeros(())

        self.run(groups, keep, temperature or self._settings.temperature)
        return self.total(everything)

    def score_text(self, token_ids: Sequence[int]) -> list[float]:
        first, *rest = token_ids
        return self.score([PromptGroup([first], [Response(rest, 0)])], len(rest), temperature=1.0).tolist()

    def run(self, groups: Sequence[PromptGroup], finish: Finish, temperature: float) -> None:
        """Goes backward too, if gradients are on. Only the last stage calls `finish`."""
        train, layout = self._settings.train, self._settings.train.parallel
        self._require_within_window(groups)
        if self._config.unshareable or not train.share_prompts:
            groups = [each for group in groups for each in group.unshared()]
        shares = partition_micro_batches(
            groups, 0 if self._config.unpackable else train.micro_batch_tokens * layout.context, layout.copies
        )
        work = sum((group.work for share in shares for row in share for group in row), Work())
        # Going backward, each product has two gradients, or one if its weight is frozen.
        products = 1 if not torch.is_grad_enabled() else 2 if train.lora.rank else 3
        self.operations += products * work.operations(self._config)
        rows = (pack(row, layout.tensor * layout.context, self._device) for row in shares[self._data_rank])
        self._run(rows, len(shares[self._data_rank]), finish, temperature)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sums over the data-parallel ranks."""
        if not self._counts:
            values.zero_()
        dist.all_reduce(values)
        return values

    def _require_within_window(self, groups: Sequence[PromptGroup]) -> None:
        """The check stage keeps such sequences out. One that got here would be scored without the window."""
        if not (window := self._config.sliding_window):
            return
        longest = max(
            (len(group.prompt) + len(each.token_ids) for group in groups for each in group.responses), default=0
        )
        if longest > window:
            raise EngineError(
                f"A prompt and its response have {longest} tokens, but the model's sliding window is {window}. "
                "Lower `data.max_prompt_tokens` or `rollout.max_new_tokens`."
            )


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
        of_all_ranks = values.new_zeros(len(own)).masked_scatter(own, values.detach())
        dist.all_reduce(of_all_ranks, group=context)
        return of_all_ranks.masked_scatter(own, values)

    logprobs, entropy = score(states[packed.scored[own] - part.start], packed.targets[own])
    return whole(logprobs), whole(entropy)
