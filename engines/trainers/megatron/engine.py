"""The policy with its gradients and its optimizer, on Megatron-core."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads

from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import weight_map
from reprise.engines.rl.micro_batches import Tree
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.engine import Engine
from reprise.engines.trainers.megatron.model import build_policy
from reprise.engines.trainers.megatron.optimizer import ShardedOptimizer
from reprise.engines.trainers.megatron.passes import MegatronPasses, load_frozen
from reprise.engines.trainers.megatron.raw import raw_settings_of
from reprise.engines.trainers.megatron.weights import ShardedWeights
from reprise.engines.trainers.passes import Finish


class MegatronEngine(Engine):
    weights: ShardedWeights
    reference: MegatronPasses | None

    def __init__(
        self, settings: TrainerSettings, device: torch.device, read: Callable[[str], torch.Tensor] | None = None
    ) -> None:
        """`read` gives Hugging Face tensors by name, in place of the model's folder."""
        super().__init__(settings, device)
        shape, train, dtype = ModelShape.read(settings.model), settings.train, getattr(torch, settings.precision)

        self.policy = build_policy(shape, settings).to(device)
        buffers = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            overlap_grad_reduce=train.overlap_reduce,
            overlap_param_gather=train.overlap_gather,
            **{"grad_reduce_in_fp32": True} | raw_settings_of(settings)["buffers"],
        )
        self._model = DistributedDataParallel(self.policy.config, buffers, self.policy)
        self.policy.config.finalize_model_grads_func = _reduce_gradients
        self.policy.config.no_sync_func = self._model.no_sync
        self.weights = ShardedWeights(self.policy, weight_map(shape))
        if read:
            self.weights.take(self.weights.weights, read)
        else:
            self.weights.load(settings.model)
        self.optimizer = ShardedOptimizer(self._model, train, dtype)
        self.passes = MegatronPasses(self._model, self._output_weight, settings, device)
        if settings.method.needs_reference and settings.holds_reference:
            self.reference, _ = load_frozen(settings.of_reference(), device)

    def _find_gradient(self, trees: Sequence[Tree], finish: Finish) -> float:
        self._model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.passes.run(trees, finish, self._settings.temperature)
        return self.optimizer.gradient_norm()

    def update(self, learning_rate: float) -> None:
        self.optimizer.update(learning_rate)

    def end_step(self) -> None:
        """With overlap, a rank has the other ranks' updates only once a forward pass has asked for them."""
        if self._settings.train.overlap_gather:
            self._model.start_param_sync(force_sync=True)

    def park(self, keep_weights: bool) -> None:
        self.parking.drop(buffer.grad_data for buffer in [*self._model.buffers, *self._model.expert_parallel_buffers])
        reference = self.reference.model.parameters() if self.reference else ()
        weights = list(self.policy.parameters())
        self.parking.park([*self.optimizer.tensors(), *reference, *weights], but=weights if keep_weights else ())

    def _output_weight(self) -> torch.Tensor:
        weight = self.policy.output_weight
        if self._settings.train.overlap_gather:  # Megatron waits when a layer is called, and this one never is
            self._model.param_to_bucket_group[weight].finish_param_sync()
        return weight


def _reduce_gradients(model: list[torch.nn.Module], _num_tokens: torch.Tensor, **options: Any) -> None:
    """Given a token count, Megatron would divide by it, and the loss is weighted already."""
    finalize_model_grads(model, None, **options)
