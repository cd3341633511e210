"""Runs a sharded model over a batch, one row at a time."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from reprise.engines.rl.packing import Packed
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.fsdp.model import Policy
from reprise.engines.trainers.fsdp.weights import FsdpWeights
from reprise.engines.trainers.fsdp.world import World
from reprise.engines.trainers.passes import Finish, Passes


class FsdpPasses(Passes):
    def __init__(self, policy: Policy, settings: TrainerSettings, world: World, with_adapters: bool = True) -> None:
        super().__init__(
            settings, world.device, dist.get_rank() // world.context.size(), not world.context.rank(), policy.routing
        )
        self._policy = policy
        self._with_adapters = with_adapters

    def _run(self, rows: Iterator[Packed], count: int, finish: Finish, temperature: float) -> None:
        self._policy.adapters.are_on = self._with_adapters
        for packed in rows:
            loss = finish(packed, *self._policy(packed, temperature))
            if torch.is_grad_enabled():
                loss.backward()
        self._policy.put_away()


def load_frozen(settings: TrainerSettings, world: World) -> tuple[FsdpPasses, FsdpWeights]:
    """Without gradients, adapters or an optimizer."""
    policy = Policy(settings, world, trains=False)
    return FsdpPasses(policy, settings, world), FsdpWeights(policy, settings, world)
