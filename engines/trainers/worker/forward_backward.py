"""The forward and backward passes over a rank's share, micro-batch by micro-batch: the part that back ends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from reprise.artifacts.errors import EngineError
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.config import read_model_config
from reprise.engines.models.flops import Work
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.micro_batches import PromptGroup, Response, fewest_micro_batches, micro_batches
from reprise.engines.trainers.ops.collectives import from_all_ranks
from reprise.engines.trainers.ops.packing import Packed, pack
from reprise.engines.trainers.shares import DataRank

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
        copy: int,
        reports: bool,
        routing: Routing | None = None,
    ) -> None:
        """`copy` and `reports` are as in `DataRank`."""
        self._config = read_model_config(settings.model)
        self._settings = settings
        self._device = device
        self._copy = copy
        self._reports = reports
        self.routing = routing or Routing(self._config, device)
        self.operations = 0
        """The floating-point operations of all ranks so far."""

    @property
    def data_rank(self) -> DataRank:
        return DataRank(self._copy, self._reports, self._settings.train.share_prompts and not self._config.unshareable)

    @abstractmethod
    def _run(self, rows: Iterator[Packed], count: int, finish: Finish, temperature: float) -> None: ...

    @torch.no_grad()
    def score(self, groups: Sequence[PromptGroup], tokens: int, temperature: float | None = None) -> torch.Tensor:
        """The log-probabilities of the share's `tokens`. Those outside `groups` are 0, as all are in earlier stages."""
        own = torch.zeros(tokens, device=self._device)

        def keep(packed: Packed, logprobs: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            own[packed.batch_indices] = logprobs
            return logprobs.new_zeros(())

        self.run(groups, keep, temperature or self._settings.temperature)
        return own

    def score_text(self, token_ids: Sequence[int]) -> list[float]:
        first, *rest = token_ids
        groups = [] if self._copy else [PromptGroup([first], [Response(rest, 0)])]
        return self.total(self.score(groups, len(rest), temperature=1.0)).tolist()

    def run(self, groups: Sequence[PromptGroup], finish: Finish, temperature: float) -> None:
        """Goes backward too, if gradients are on. Only the last stage calls `finish`."""
        train, layout = self._settings.train, self._settings.train.parallel
        if not self.data_rank.shares_prompts:
            groups = [each for group in groups for each in group.unshared()]
        budget = 0 if self._config.unpackable else train.micro_batch_tokens * layout.context
        fewest = fewest_micro_batches(groups, budget)
        work = sum((group.work for row in micro_batches(groups, budget, fewest) for group in row), Work())
        longest = max((len(own.prompt) + len(each.token_ids) for own in groups for each in own.responses), default=0)
        counts, works, lengths = zip(*from_all_ranks((fewest, work if self._reports else Work(), longest)), strict=True)
        self._require_within_window(max(lengths))
        # Going backward, each product has two gradients, or one if its weight is frozen.
        products = 1 if not torch.is_grad_enabled() else 2 if train.lora.rank else 3
        self.operations += products * sum(works, Work()).operations(self._config)
        # Ranks that share experts or shards must make their passes together.
        rows = micro_batches(groups, budget, max(counts))
        self._run(
            (pack(row, layout.tensor * layout.context, self._device) for row in rows), len(rows), finish, temperature
        )

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sums over the data-parallel ranks."""
        if not self._reports:
            values.zero_()
        dist.all_reduce(values)
        return values

    def _require_within_window(self, longest: int) -> None:
        """The check stage keeps such sequences out. One that got here would be scored without the window."""
        if (window := self._config.sliding_window) and longest > window:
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
