"""Megatron's distributed optimizer, around torch's AdamW on every accelerator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32

from reprise.engines.models.checksums import state_key
from reprise.engines.trainers.megatron.weights import Shard
from reprise.engines.trainers.ops.adamw import MOMENTS, AdamW

if TYPE_CHECKING:
    from reprise.artifacts.recipe.sections.train import Train


class ShardedOptimizer:
    """Each data-parallel rank has the master weights and moments of one range of the parameters."""

    def __init__(self, model: torch.nn.Module, train: Train, dtype: torch.dtype) -> None:
        settings = train.optimizer
        self._max_norm = settings.max_grad_norm
        config = OptimizerConfig(
            optimizer="adam",
            lr=settings.learning_rate,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
        )
        self._chain = get_megatron_optimizer(config, [model], use_gloo_process_groups=False)
        # With expert parallelism, the experts have an optimizer of their own.
        self._parts = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]
        for part in self._parts:
            groups = [
                # `wd_mult` is 0 for norms and biases.
                {"params": group["params"], "weight_decay": settings.weight_decay * group["wd_mult"]}
                for group in part.optimizer.param_groups
            ]
            part.optimizer = AdamW(groups, settings, train.offload_optimizer)

    def zero_grad(self) -> None:
        self._chain.zero_grad()

    def gradient_norm(self) -> float:
        self._chain.prepare_grads()
        self._norm = float(self._chain.get_grad_norm())
        return self._norm

    @torch.no_grad()
    def update(self, learning_rate: float) -> None:
        """Follows the gradient whose norm was just taken."""
        for part in self._parts:
            if parameters := part.get_parameters():
                clip_grad_by_total_norm_fp32(parameters, self._max_norm, self._norm)
            for group in part.optimizer.param_groups:
                group["lr"] = learning_rate
        self._chain.step_with_ready_grads()

    def set_updates_made(self, count: int) -> None:
        for part in self._parts:
            for state in part.optimizer.state.values():
                state["step"].fill_(count)

    def tensors(self) -> Iterator[torch.Tensor]:
        """This rank's master weights and moments."""
        for part in self._parts:
            for master, state in part.optimizer.state.items():
                yield from (master, *(state[name] for name in MOMENTS))

    def stored(self, shards: Sequence[Shard]) -> Iterator[ShardedTensor]:
        """Views of this rank's state, as boxes of the whole tensors, so that any layout can load them.

        Megatron's own format of this kind gathers all the state on every rank. It also reads each bucket after a
        padded one at the wrong offset.
        """
        owned = dict(self._owned())
        for shard in shards:
            start, tensors = owned.get(shard.parameter, (0, {}))
            for name, values in tensors.items():
                yield from shard.stored_range(state_key(name, ""), values, start)

    def _owned(self) -> Iterator[tuple[torch.nn.Parameter, tuple[int, dict[str, Any]]]]:
        for part in self._parts:
            for parameter in part.model_param_gbuf_map:
                tensors = part._get_main_param_and_optimizer_states(parameter)
                # A float32 parameter is its own master.
                names = MOMENTS if parameter.dtype == torch.float32 else ("param", *MOMENTS)
                start = part._get_model_param_range_map(parameter)["param"].start
                yield parameter, (start, {name: tensors[name] for name in names})
