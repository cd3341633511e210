"""Runs Megatron's schedule over a batch, under any layout."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import weight_map
from reprise.engines.rl.packing import Packed
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.logprobs import score_targets
from reprise.engines.trainers.megatron.model import build_policy, forward_packed
from reprise.engines.trainers.megatron.routers import connect_routers
from reprise.engines.trainers.megatron.weights import ShardedWeights
from reprise.engines.trainers.passes import Finish, Passes, Scores, score_row


class MegatronPasses(Passes):
    def __init__(
        self,
        model: torch.nn.Module,
        output_weight: Callable[[], torch.Tensor],
        settings: TrainerSettings,
        device: torch.device,
    ) -> None:
        # Only the last stage has results, and its tensor- and context-parallel ranks all have the same.
        counts = not parallel_state.get_tensor_and_context_parallel_rank()
        super().__init__(settings, device, parallel_state.get_data_parallel_rank(), counts)
        connect_routers(model, self.routing, settings.train.replay_experts)
        self.model = model
        self._output_weight = output_weight

    def _run(self, rows: Iterator[Packed], count: int, finish: Finish, temperature: float) -> None:
        def forward_step(remaining: Iterator[Packed], model: torch.nn.Module) -> tuple[torch.Tensor, Any]:
            packed = next(remaining)
            return forward_packed(model, packed), partial(as_megatron_expects, packed)

        def score(states: torch.Tensor, targets: torch.Tensor) -> Scores:
            group = parallel_state.get_tensor_model_parallel_group()
            return score_targets(states, self._output_weight(), targets, self._outline.vocabulary, temperature, group)

        def as_megatron_expects(packed: Packed, hidden: torch.Tensor) -> tuple[torch.Tensor, int, None]:
            scores = score_row(packed, hidden[:, 0], score, parallel_state.get_context_parallel_group())
            return finish(packed, *scores), len(packed.targets), None

        train = self._settings.train
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=rows,
            model=[self.model],
            num_microbatches=count,
            seq_length=train.micro_batch_tokens * train.parallel.context,
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )


def load_frozen(settings: TrainerSettings, device: torch.device) -> tuple[MegatronPasses, ShardedWeights]:
    """Without gradients or an optimizer."""
    shape = ModelShape.read(settings.model)
    policy = build_policy(shape, settings)
    policy.to(device).requires_grad_(False).eval()
    weights = ShardedWeights(policy, weight_map(shape))
    weights.load(settings.model)
    return MegatronPasses(policy, lambda: policy.output_weight, settings, device), weights
