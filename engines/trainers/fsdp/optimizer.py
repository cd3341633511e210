"""AdamW on each rank's own rows, which in float32 are the master weights."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from reprise.artifacts.recipe.sections.train import Train
from reprise.engines.trainers.fsdp.weights import RowShard
from reprise.engines.trainers.ops.adamw import MOMENTS, AdamW


class FsdpOptimizer:
    def __init__(self, rows: Mapping[str, RowShard], train: Train, device: torch.device) -> None:
        self._max_norm = train.optimizer.max_grad_norm
        self._device = device
        self._rows = {name: each for name, each in rows.items() if each.parameter.requires_grad}
        self._masters = {name: each.values for name, each in self._rows.items()}
        vectors, others = ([each for each in self._masters.values() if (each.dim() == 1) == flat] for flat in (1, 0))
        groups = [
            {"params": others, "weight_decay": train.optimizer.weight_decay},
            {"params": vectors, "weight_decay": 0},
        ]
        self._adamw = AdamW(groups, train.optimizer, train.offload_optimizer)

    def zero_grad(self) -> None:
        for name, rows in self._rows.items():
            rows.parameter.grad = self._masters[name].grad = None

    def gradient_norm(self) -> float:
        self._follow_weights()
        for name, rows in self._rows.items():
            master, gradient = self._masters[name], rows.parameter.grad
            master.grad = torch.zeros_like(master) if gradient is None else gradient.to_local()
        norms = torch.stack([torch.linalg.vector_norm(each.grad) for each in self._masters.values()])
        dist.all_reduce(square := norms.square().sum().to(self._device))
        self._norm = float(square.sqrt())
        return self._norm

    def update(self, learning_rate: float) -> None:
        """Follows the gradient whose norm was just taken."""
        if (factor := self._max_norm / (self._norm + 1e-6)) < 1:
            torch._foreach_mul_([each.grad for each in self._masters.values()], factor)
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate
        self._adamw.step()
        self.zero_grad()

    def set_updates_made(self, count: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(count)

    def state(self) -> dict[str, dict[str, torch.Tensor]]:
        """For each trained parameter, this rank's rows of it and of its moments."""
        self._follow_weights()
        return {
            name: {"param": master, **{moment: self._adamw.state[master][moment] for moment in MOMENTS}}
            for name, master in self._masters.items()
        }

    def _follow_weights(self) -> None:
        """FSDP may move a short shard into padded memory at its first pass."""
        for name, rows in self._rows.items():
            self._masters[name].data = rows.values
