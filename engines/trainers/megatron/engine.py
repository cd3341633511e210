"""The policy on Megatron-core: its schedule of forward and backward passes, its gradients and its optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func

from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.config import read_family_config
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.megatron.model import build_policy, forward_packed
from reprise.engines.trainers.megatron.optimizer import ShardedOptimizer
from reprise.engines.trainers.megatron.raw import raw_settings_of
from reprise.engines.trainers.megatron.weights import ShardedWeights
from reprise.engines.trainers.micro_batches import PromptGroup
from reprise.engines.trainers.ops.logprobs import score_targets
from reprise.engines.trainers.ops.packing import Packed
from reprise.engines.trainers.worker.engine import Engine
from reprise.engines.trainers.worker.forward_backward import Finish, ForwardBackward, Routing, Scores, score_row


class MegatronEngine(Engine):
    weights: ShardedWeights
    reference: MegatronForwardBackward | None

    def __init__(
        self, settings: TrainerSettings, device: torch.device, read: Callable[[str], torch.Tensor] | None = None
    ) -> None:
        """`read` gives Hugging Face tensors by name, in place of the model's folder."""
        super().__init__(settings, device)
        model_config, train = read_family_config(settings.model), settings.train

        self.policy = build_policy(model_config, settings).to(device)
        buffers = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            overlap_grad_reduce=train.overlap_reduce,
            overlap_param_gather=train.overlap_gather,
            **{"grad_reduce_in_fp32": True} | raw_settings_of(settings)["buffers"],
        )
        self._model = DistributedDataParallel(self.policy.config, buffers, self.policy)
        self.policy.config.finalize_model_grads_func = _reduce_gradients
        self.policy.config.no_sync_func = self._model.no_sync
        self.weights = ShardedWeights(self.policy, model_config.weight_map())
        if read:
            self.weights.take(self.weights.weights, read)
        else:
            self.weights.load(settings.model)
        self.optimizer = ShardedOptimizer(self._model, train, getattr(torch, settings.precision))
        self.forward_backward = MegatronForwardBackward(self._model, self._output_weight, settings, device)
        if settings.method.needs_reference and settings.holds_reference:
            self.reference, _ = load_frozen(settings.of_reference(), device)

    def _find_gradient(self, groups: Sequence[PromptGroup], finish: Finish) -> float:
        self._model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.forward_backward.run(groups, finish, self._settings.temperature)
        return self.optimizer.gradient_norm()

    def update(self, learning_rate: float) -> None:
        self.optimizer.update(learning_rate)

    def end_step(self) -> None:
        """With overlap, a rank has the other ranks' updates only once a forward pass has asked for them."""
        if self._settings.train.overlap_gather:
            self._model.start_param_sync(force_sync=True)

    def offload(self, keep_weights: bool) -> None:
        self.offloader.drop(buffer.grad_data for buffer in [*self._model.buffers, *self._model.expert_parallel_buffers])
        reference = self.reference.model.parameters() if self.reference else ()
        weights = list(self.policy.parameters())
        self.offloader.offload([*self.optimizer.tensors(), *reference, *weights], but=weights if keep_weights else ())

    def _output_weight(self) -> torch.Tensor:
        weight = self.policy.output_weight
        if self._settings.train.overlap_gather:  # Megatron waits when a layer is called, and this one never is
            self._model.param_to_bucket_group[weight].finish_param_sync()
        return weight


def _reduce_gradients(model: list[torch.nn.Module], _num_tokens: torch.Tensor, **options: Any) -> None:
    """Given a token count, Megatron would divide by it, and the loss is weighted already."""
    finalize_model_grads(model, None, **options)


class MegatronForwardBackward(ForwardBackward):
    def __init__(
        self,
        model: torch.nn.Module,
        output_weight: Callable[[], torch.Tensor],
        settings: TrainerSettings,
        device: torch.device,
    ) -> None:
        # Only the last stage has results, and its tensor- and context-parallel ranks all have the same.
        reports = parallel_state.is_pipeline_last_stage() and not parallel_state.get_tensor_and_context_parallel_rank()
        super().__init__(settings, device, parallel_state.get_data_parallel_rank(), reports)
        _connect_routers(model, self.routing, settings.train.replay_experts)
        self.model = model
        self._output_weight = output_weight
        self._logits_per_chunk = find_accelerator(settings.accelerator).logits_per_chunk

    def _run(self, rows: Iterator[Packed], count: int, finish: Finish, temperature: float) -> None:
        def forward_step(remaining: Iterator[Packed], model: torch.nn.Module) -> tuple[torch.Tensor, Any]:
            packed = next(remaining)
            return forward_packed(model, packed), partial(as_megatron_expects, packed)

        def score(states: torch.Tensor, targets: torch.Tensor) -> Scores:
            group = parallel_state.get_tensor_model_parallel_group()
            weight, vocabulary = self._output_weight(), self._config.vocabulary
            return score_targets(states, weight, targets, vocabulary, temperature, self._logits_per_chunk, group)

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


def load_frozen(settings: TrainerSettings, device: torch.device) -> tuple[MegatronForwardBackward, ShardedWeights]:
    """Loads a model without gradients or an optimizer."""
    model_config = read_family_config(settings.model)
    policy = build_policy(model_config, settings)
    policy.to(device).requires_grad_(False).eval()
    weights = ShardedWeights(policy, model_config.weight_map())
    weights.load(settings.model)
    return MegatronForwardBackward(policy, lambda: policy.output_weight, settings, device), weights


@dataclass
class _Router:
    """Connects one of Megatron's routers to a Routing."""

    routing: Routing
    layer: int

    def before_layer(self, _: torch.nn.Module, __: Any, options: dict[str, Any]) -> None:
        """A pipeline has several rows under way, and computes a layer again long after. So the row says which."""
        experts, group = options["packed_seq_params"].experts, parallel_state.get_tensor_model_parallel_group()
        self.routing.replayed = None if experts is None else experts.chunk(group.size())[group.rank()]

    def get_replay_topk(
        self, scores: torch.Tensor, topk: int, groups: Any, in_group: Any, own_choice: Callable[..., Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As Megatron's RouterReplay, which keeps a global queue that a pass without gradients would leave behind."""
        if (chosen := self.routing.replayed_in(self.layer)) is None:
            return own_choice(scores, topk, groups, in_group)
        return scores.gather(1, chosen), chosen

    def after_router(self, _: torch.nn.Module, __: Any, output: tuple[torch.Tensor, torch.Tensor]) -> None:
        self.routing.count(self.layer, output[1].sum(dim=0))


def _connect_routers(model: torch.nn.Module, routing: Routing, replays: bool) -> None:
    for layer in model.modules():
        if router := getattr(getattr(layer, "mlp", None), "router", None):
            own = _Router(routing, layer.layer_number - 1)
            router.register_forward_hook(own.after_router)
            if replays:
                layer.register_forward_pre_hook(own.before_layer, with_kwargs=True)
                router.router_replay = own
