"""Passes over a batch on Megatron-core, under any layout."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func

from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import weight_map
from reprise.engines.rl.micro_batches import Tree, deal
from reprise.engines.rl.objective import SUMS
from reprise.engines.rl.packing import Packed, pack
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.learner import Loss
from reprise.engines.trainers.megatron.logprobs import score_targets
from reprise.engines.trainers.megatron.model import Policy, build_policy, forward_packed, own_part
from reprise.engines.trainers.megatron.optimizer import ShardedOptimizer
from reprise.engines.trainers.megatron.weights import ShardedWeights

# Parameters whose gradients are summed together. None is Megatron's choice.
BUCKET_PARAMETERS: int | None = None


class MegatronEngine:
    def __init__(self, settings: TrainerSettings, device: torch.device) -> None:
        self.device = device
        self._settings = settings
        self._shape = ModelShape.read(settings.model)
        train, dtype = settings.train, getattr(torch, settings.precision)

        self.policy = build_policy(self._shape, train, dtype).to(device)
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=train.overlap_reduce,
            overlap_param_gather=train.overlap_gather,
            bucket_size=BUCKET_PARAMETERS,
        )
        self._model = DistributedDataParallel(self.policy.config, buffers, self.policy)
        self.policy.config.finalize_model_grads_func = _reduce_gradients
        self.policy.config.no_sync_func = self._model.no_sync
        self.weights = self._load(self.policy)
        self.optimizer = ShardedOptimizer(self._model, train, dtype)

        self.reference = None
        if settings.method.kl_coefficient:
            self.reference = build_policy(self._shape, train, dtype).to(device).requires_grad_(False).eval()
            self._load(self.reference)

    @torch.no_grad()
    def score(
        self, trees: Sequence[Tree], tokens: int, reference: bool = False, temperature: float | None = None
    ) -> torch.Tensor:
        everything = torch.zeros(tokens, device=self.device)

        def keep(packed: Packed, logprobs: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            everything[packed.places] = logprobs
            return logprobs.new_zeros(())

        self._run(trees, keep, reference, temperature or self._settings.temperature)
        return _total_over_copies(everything)

    def backward(self, trees: Sequence[Tree], loss: Loss) -> tuple[torch.Tensor, float]:
        sums = torch.zeros(len(SUMS), device=self.device)

        def count(packed: Packed, logprobs: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
            value, more = loss(packed, logprobs, entropy)
            sums.add_(more)
            return value

        self._model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self._run(trees, count, reference=False, temperature=self._settings.temperature)
        return _total_over_copies(sums), self.optimizer.gradient_norm()

    def update(self, learning_rate: float) -> None:
        self.optimizer.update(learning_rate)

    def gather_new_weights(self) -> None:
        """With overlap, a rank has the other ranks' updates only once a forward pass has asked for them."""
        if self._settings.train.overlap_gather:
            self._model.start_param_sync(force_sync=True)

    def _load(self, policy: Policy) -> ShardedWeights:
        weights = ShardedWeights(policy, weight_map(self._shape))
        weights.load(self._settings.model)
        return weights

    def _run(
        self,
        trees: Sequence[Tree],
        finish: Callable[[Packed, torch.Tensor, torch.Tensor], torch.Tensor],
        reference: bool,
        temperature: float,
    ) -> None:
        """Runs Megatron's schedule. Only the last stage calls `finish`, which gives the loss."""
        train, layout = self._settings.train, self._settings.train.parallel
        budget = train.micro_batch_tokens * layout.context
        micro_batches = deal(trees, budget, layout.copies)[parallel_state.get_data_parallel_rank()]

        def forward_step(remaining: Iterator[list[Tree]], model: torch.nn.Module) -> tuple[torch.Tensor, Any]:
            packed = pack(next(remaining), layout.tensor * layout.context, self.device)
            return forward_packed(model, packed), partial(as_megatron_expects, packed)

        def as_megatron_expects(packed: Packed, hidden: torch.Tensor) -> tuple[torch.Tensor, int, None]:
            scores = self._score_row(packed, hidden, self._output_weight(reference), temperature)
            return finish(packed, *scores), len(packed.targets), None

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(micro_batches),
            model=[self.reference if reference else self._model],
            num_microbatches=len(micro_batches),
            seq_length=budget,
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )

    def _output_weight(self, reference: bool) -> torch.Tensor:
        if reference and self.reference:
            return self.reference.output_weight
        weight = self.policy.output_weight
        if self._settings.train.overlap_gather:  # Megatron waits when a layer is called, and this one never is
            self._model.param_to_bucket_group[weight].finish_param_sync()
        return weight

    def _score_row(
        self, packed: Packed, hidden: torch.Tensor, weight: torch.Tensor, temperature: float
    ) -> list[torch.Tensor]:
        """Every context-parallel rank gets the whole row's scores, as a loss may need, with gradients for its own."""
        part, group = own_part(packed), parallel_state.get_context_parallel_group()
        own = (packed.scored >= part.start) & (packed.scored < part.stop)
        states = hidden[packed.scored[own] - part.start, 0]
        scores = score_targets(states, weight, packed.targets[own], self._shape.vocabulary, temperature)
        return [
            tensor_parallel.reduce_from_tensor_model_parallel_region(
                each.new_zeros(len(own)).masked_scatter(own, each), group
            )
            for each in scores
        ]


def _total_over_copies(values: torch.Tensor) -> torch.Tensor:
    """Only the last stage has values, and its tensor- and context-parallel ranks all have the same."""
    if parallel_state.get_tensor_and_context_parallel_rank():
        values.zero_()
    dist.all_reduce(values)
    return values


def _reduce_gradients(model: list[torch.nn.Module], _num_tokens: torch.Tensor, **options: Any) -> None:
    """Given a token count, Megatron would divide by it, and the loss is weighted already."""
    finalize_model_grads(model, None, **options)
