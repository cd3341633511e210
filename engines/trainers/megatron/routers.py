"""Connects Megatron's routers to a Routing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state

from reprise.engines.trainers.routing import Routing


@dataclass
class _Router:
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


def connect_routers(model: torch.nn.Module, routing: Routing, replays: bool) -> None:
    for layer in model.modules():
        if router := getattr(getattr(layer, "mlp", None), "router", None):
            own = _Router(routing, layer.layer_number - 1)
            router.register_forward_hook(own.after_router)
            if replays:
                layer.register_forward_pre_hook(own.before_layer, with_kwargs=True)
                router.router_replay = own
