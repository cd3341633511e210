"""The Trainer protocol on Megatron-core. It needs a default process group, from Ray actors or from torchrun."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func

from reprise.artifacts.errors import EngineError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import weight_map
from reprise.engines.rl.losses import clipped_surrogate
from reprise.engines.rl.packing import Answer, Packed, Tree, pack, share_of_rank, trees_to_train
from reprise.engines.trainers.base import Bucket, Rendezvous, TrainerSettings
from reprise.engines.trainers.megatron.logprobs import Scored, score_targets
from reprise.engines.trainers.megatron.model import build_policy, forward_packed
from reprise.engines.trainers.megatron.optimizer import build_optimizer, separate_step_counts
from reprise.engines.trainers.megatron.sender import WeightSender
from reprise.engines.trainers.megatron.weights import ShardedWeights, sharded_state

_SUMS = ("loss", "tokens", "entropy", "clip_share", "logprob_gap")
_ANY_LAYOUT = {"distrib_optim_sharding_type": "fully_reshardable"}


class MegatronTrainer:
    def __init__(self, settings: TrainerSettings) -> None:
        self._settings = settings
        self._shape = ModelShape.read(settings.model)
        self._accelerator = find_accelerator(settings.accelerator)
        self._device = torch.device(self._accelerator.torch_device)
        layout, dtype = settings.train.parallel, getattr(torch, settings.precision)
        timeout = timedelta(seconds=settings.timeout_seconds)

        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor,
            pipeline_model_parallel_size=layout.pipeline,
            distributed_timeout_minutes=timeout / timedelta(minutes=1),
        )
        tensor_parallel.model_parallel_cuda_manual_seed(settings.seed)
        self._policy = build_policy(self._shape, layout, dtype).to(self._device)
        self._policy.config.finalize_model_grads_func = _reduce_gradients
        # Megatron cuts its buffers into buckets only for overlap. A save makes six copies of each in turn.
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=True
        )
        self._model = DistributedDataParallel(self._policy.config, buffers, self._policy)
        self._policy.config.no_sync_func = self._model.no_sync
        weights = weight_map(self._shape)
        self.weights = ShardedWeights(self._policy, weights)
        self.weights.load(settings.model)
        self._optimizer = build_optimizer(self._model, settings.train.optimizer, dtype)
        self._sender = WeightSender(self.weights, weights, settings.precision, timeout)

    def step(self, batch: pa.Table) -> dict[str, float]:
        micro_batches = share_of_rank(
            trees_to_train(batch, self._settings.algorithm),
            self._settings.train.micro_batch_tokens,
            parallel_state.get_data_parallel_rank(),
            parallel_state.get_data_parallel_world_size(),
        )
        self._model.zero_grad_buffer()
        self._optimizer.zero_grad()
        sums = sum(self._run(micro_batches, self._policy_loss), torch.zeros(len(_SUMS), device=self._device))
        _, grad_norm, _ = self._optimizer.step()
        if not math.isfinite(grad_norm):
            raise EngineError("The gradient is not finite. Lower `train.optimizer.learning_rate`.")

        # Only the last pipeline stage has sums, and its tensor-parallel ranks all have the same.
        dist.all_reduce(sums)
        totals = dict(zip(_SUMS, (sums / self._settings.train.parallel.tensor).tolist(), strict=True))
        loss, tokens = totals.pop("loss"), totals.pop("tokens")
        means = {name: total / tokens for name, total in totals.items()}
        return {"loss": loss, "grad_norm": float(grad_norm), "trained_tokens": tokens, **means}

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        def plain_logprobs(packed: Packed, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return hidden.new_zeros(()), self._score(packed, hidden, temperature=1.0).logprobs

        first, *rest = token_ids
        results = self._run([[Tree([first], [Answer(rest, [0.0] * len(rest))])]], plain_logprobs)
        logprobs = results[0] if results else torch.empty(len(rest), device=self._device)
        dist.broadcast(logprobs, src=dist.get_world_size() - 1)
        return logprobs.tolist()

    def save(self, folder: Path) -> None:
        self._accelerator.release_memory()
        dist_checkpointing.save(self._state(is_loading=False), str(folder))

    def load(self, folder: Path) -> None:
        state = dist_checkpointing.load(self._state(is_loading=True), str(folder))
        self._policy.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        separate_step_counts(self._optimizer)

    def open_sync_group(self, host: str, receivers: int) -> Rendezvous | None:
        return self._sender.open_group(host, receivers)

    def join_sync_group(self) -> None:
        self._sender.join_group()

    def buckets(self) -> list[Bucket]:
        return self._sender.buckets

    def send(self, bucket: int) -> None:
        self._sender.send(bucket)

    def _state(self, is_loading: bool) -> dict[str, Any]:
        model = sharded_state(self._policy)
        return {
            "model": model,
            "optimizer": self._optimizer.sharded_state_dict(model, is_loading, metadata=_ANY_LAYOUT),
        }

    def _run(
        self,
        micro_batches: list[list[Tree]],
        finish: Callable[[Packed, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
    ) -> list[torch.Tensor]:
        """Runs Megatron's schedule. `finish` gives a loss and a result, which only the last stage returns."""

        def forward_step(remaining: Iterator[list[Tree]], model: torch.nn.Module) -> tuple[torch.Tensor, Any]:
            packed = pack(next(remaining), self._settings.train.parallel.tensor, self._device)
            return forward_packed(model, packed), partial(as_megatron_expects, packed)

        def as_megatron_expects(packed: Packed, hidden: torch.Tensor) -> tuple[torch.Tensor, int, torch.Tensor]:
            loss, result = finish(packed, hidden)
            return loss, len(packed.targets), result

        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(micro_batches),
            model=[self._model],
            num_microbatches=len(micro_batches),
            seq_length=self._settings.train.micro_batch_tokens,
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )

    def _score(self, packed: Packed, hidden: torch.Tensor, temperature: float) -> Scored:
        weight = self._policy.output_weight
        return score_targets(hidden[packed.scored, 0], weight, packed.targets, self._shape.vocabulary, temperature)

    def _policy_loss(self, packed: Packed, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs, entropy = self._score(packed, hidden, self._settings.temperature)
        behaviour = packed.behaviour_logprobs
        losses, clipped = clipped_surrogate(logprobs, behaviour, packed.advantages, self._settings.algorithm)
        loss = (losses * packed.weights).sum()
        real = packed.weights > 0
        sums = [loss, real.sum(), entropy[real].sum(), clipped[real].sum(), (logprobs - behaviour)[real].abs().sum()]
        return loss, torch.stack([each.detach().float() for each in sums])


def _reduce_gradients(model: list[torch.nn.Module], _num_tokens: torch.Tensor, **options: Any) -> None:
    """Given a token count, Megatron would divide by it, and the loss is weighted already."""
    finalize_model_grads(model, None, **options)
