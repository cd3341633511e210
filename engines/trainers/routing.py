"""The experts that tokens go to: counts them, and gives the generator's choices in place of the model's own."""

import torch
import torch.distributed as dist

from reprise.engines.models.config import ModelConfig


class Routing:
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
