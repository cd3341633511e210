"""A policy with its gradients and its optimizer: what a back end supplies, and what follows from that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.engines.models.checksums import part_checksums, part_of
from reprise.engines.models.hugging_face import read_tensor
from reprise.engines.models.weight_map import Weight
from reprise.engines.rl.objective import SUMS
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.forward_backward import Finish, ForwardBackward
from reprise.engines.trainers.micro_batches import PromptGroup
from reprise.engines.trainers.offload import Offloader
from reprise.engines.trainers.packing import Packed

Loss = Callable[[Packed, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From a row, its log-probabilities and its entropy, to its loss and its SUMS."""


class Weights(ABC):
    """Between a sharded model and whole Hugging Face tensors. Every rank makes the same calls, in the same order."""

    weights: list[Weight]

    def load(self, model: Path) -> None:
        """The folder has been held against the model."""
        stored = stored_tensors(model)
        self.take(self.weights, lambda name: read_tensor(stored[name]))

    @abstractmethod
    def take(self, weights: Iterable[Weight], read: Callable[[str], torch.Tensor]) -> None:
        """Keeps this rank's shards of the Hugging Face tensors that `read` gives."""

    @abstractmethod
    def gather(self, weight: Weight) -> dict[str, torch.Tensor]:
        """The weight's Hugging Face tensors on rank 0, and nothing elsewhere."""

    def part_checksums(self, parts: Sequence[str]) -> list[int]:
        """On rank 0."""
        wanted = set(parts)
        weights = [weight for weight in self.weights if not wanted.isdisjoint(map(part_of, weight.parts))]
        return part_checksums((each for weight in weights for each in self.gather(weight).items()), parts)


class Engine(ABC):
    """Every rank gets the same arguments, takes its share of the work, and gives the same result."""

    weights: Weights
    passes: ForwardBackward
    reference: ForwardBackward | None = None

    def __init__(self, settings: TrainerSettings, device: torch.device) -> None:
        self.device = device
        self.offloader = Offloader(device)
        self._settings = settings

    @property
    def operations(self) -> int:
        """The floating-point operations of all ranks so far, as `Work` counts them."""
        return self.passes.operations + (self.reference.operations if self.reference else 0)

    def score(self, trees: Sequence[PromptGroup], tokens: int, reference: bool = False) -> torch.Tensor:
        """The log-probabilities of the batch's `tokens`, with 0 for those that are not in `trees`."""
        passes = self.reference if reference else self.passes
        assert passes, "the batch must bring the reference's log-probabilities"
        return passes.score(trees, tokens)

    def backward(self, trees: Sequence[PromptGroup], loss: Loss) -> tuple[torch.Tensor, dict[str, float]]:
        """Finds the gradient. Gives the total SUMS, and figures of the whole update, with `grad_norm` among them."""
        sums = torch.zeros(len(SUMS), device=self.device)

        def count(packed: Packed, logprobs: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
            value, more = loss(packed, logprobs, entropy)
            sums.add_(more)
            return value

        self.passes.routing.reset()
        norm = self._find_gradient(trees, count)
        return self.passes.total(sums), {"grad_norm": norm, **self.passes.routing.balance()}

    @abstractmethod
    def _find_gradient(self, trees: Sequence[PromptGroup], finish: Finish) -> float:
        """Gives its norm."""

    @abstractmethod
    def update(self, learning_rate: float) -> None: ...

    def end_step(self) -> None:
        return None

    @abstractmethod
    def park(self, keep_weights: bool) -> None:
        """Until `parking.restore`."""
