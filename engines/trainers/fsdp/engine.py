"""The policy with its gradients and its optimizer, on FSDP."""

from collections.abc import Sequence

from reprise.engines.rl.micro_batches import Tree
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.engine import Engine
from reprise.engines.trainers.fsdp.model import Policy
from reprise.engines.trainers.fsdp.optimizer import FsdpOptimizer
from reprise.engines.trainers.fsdp.passes import FsdpPasses, load_frozen
from reprise.engines.trainers.fsdp.weights import FsdpWeights
from reprise.engines.trainers.fsdp.world import World
from reprise.engines.trainers.passes import Finish


class FsdpEngine(Engine):
    weights: FsdpWeights

    def __init__(self, settings: TrainerSettings, world: World) -> None:
        super().__init__(settings, world.device)
        self.policy = Policy(settings, world, trains=True)
        self.weights = FsdpWeights(self.policy, settings, world)
        self.optimizer = FsdpOptimizer(self.weights.rows, settings.train, world.device)
        self.passes = FsdpPasses(self.policy, settings, world)
        self._reference_weights: FsdpWeights | None = None
        if settings.method.needs_reference and settings.holds_reference:
            if settings.train.lora.rank and not settings.teacher:
                self.reference = FsdpPasses(self.policy, settings, world, with_adapters=False)
            else:
                self.reference, self._reference_weights = load_frozen(settings.of_reference(), world)

    def _find_gradient(self, trees: Sequence[Tree], finish: Finish) -> float:
        self.optimizer.zero_grad()
        self.passes.run(trees, finish, self._settings.temperature)
        return self.optimizer.gradient_norm()

    def update(self, learning_rate: float) -> None:
        self.optimizer.update(learning_rate)

    def park(self, keep_weights: bool) -> None:
        self.optimizer.zero_grad()
        state = [tensor for each in self.optimizer.state().values() for tensor in each.values()]
        reference = [each.values for each in self._reference_weights.rows.values()] if self._reference_weights else []
        weights = [each.values for each in self.weights.rows.values()]
        self.parking.park([*state, *reference, *weights], but=weights if keep_weights else ())
