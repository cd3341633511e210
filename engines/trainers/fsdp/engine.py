"""The policy on FSDP: its forward and backward passes, its gradients and its optimizer."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.fsdp.model import Policy
from reprise.engines.trainers.fsdp.optimizer import FsdpOptimizer
from reprise.engines.trainers.fsdp.weights import FsdpWeights
from reprise.engines.trainers.fsdp.world import World
from reprise.engines.trainers.micro_batches import PromptGroup
from reprise.engines.trainers.ops.packing import Packed
from reprise.engines.trainers.worker.engine import Engine
from reprise.engines.trainers.worker.forward_backward import Finish, ForwardBackward


class FsdpForwardBackward(ForwardBackward):
    def __init__(self, policy: Policy, settings: TrainerSettings, world: World, with_adapters: bool = True) -> None:
        super().__init__(
            settings, world.device, dist.get_rank() // world.context.size(), not world.context.rank(), policy.routing
        )
        self._policy = policy
        self._with_adapters = with_adapters

    def _run(self, rows: Iterator[Packed], count: int, finish: Finish, temperature: float) -> None:
        self._policy.adapters.enabled = self._with_adapters
        for packed in rows:
            loss = finish(packed, *self._policy(packed, temperature))
            if torch.is_grad_enabled():
                loss.backward()
        self._policy.reshard()


def load_frozen(settings: TrainerSettings, world: World) -> tuple[FsdpForwardBackward, FsdpWeights]:
    """Loads a model without gradients, adapters or an optimizer."""
    policy = Policy(settings, world, trains=False)
    return FsdpForwardBackward(policy, settings, world), FsdpWeights(policy, settings, world)


class FsdpEngine(Engine):
    weights: FsdpWeights

    def __init__(self, settings: TrainerSettings, world: World) -> None:
        super().__init__(settings, world.device)
        self.policy = Policy(settings, world, trains=True)
        self.weights = FsdpWeights(self.policy, settings, world)
        self.optimizer = FsdpOptimizer(self.weights.rows, settings.train, world.device)
        self.forward_backward = FsdpForwardBackward(self.policy, settings, world)
        self._reference_weights: FsdpWeights | None = None
        if settings.method.needs_reference and settings.holds_reference:
            if settings.train.lora.rank and not settings.teacher:
                self.reference = FsdpForwardBackward(self.policy, settings, world, with_adapters=False)
            else:
                self.reference, self._reference_weights = load_frozen(settings.of_reference(), world)

    def _find_gradient(self, groups: Sequence[PromptGroup], finish: Finish) -> float:
        self.optimizer.zero_grad()
        self.forward_backward.run(groups, finish, self._settings.temperature)
        return self.optimizer.gradient_norm()

    def update(self, learning_rate: float) -> None:
        self.optimizer.update(learning_rate)

    def offload(self, keep_weights: bool) -> None:
        self.optimizer.zero_grad()
        state = [tensor for each in self.optimizer.state().values() for tensor in each.values()]
        reference = [each.values for each in self._reference_weights.rows.values()] if self._reference_weights else []
        weights = [each.values for each in self.weights.rows.values()]
        self.offloader.offload([*state, *reference, *weights], but=weights if keep_weights else ())
