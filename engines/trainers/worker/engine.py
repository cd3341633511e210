"""The engine that each back end implements: the policy with its gradients, its optimizer and its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.engines.models.batching import in_distinct_batches
from reprise.engines.models.checksums import part_checksums, part_of
from reprise.engines.models.hugging_face import read_tensor
from reprise.engines.models.weight_map import Weight
from reprise.engines.rl.objective import SUMS
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.micro_batches import PromptGroup
from reprise.engines.trainers.ops.collectives import from_all_ranks
from reprise.engines.trainers.ops.host_memory import Offloader
from reprise.engines.trainers.ops.packing import Packed
from reprise.engines.trainers.worker.forward_backward import Finish, ForwardBackward

Loss = Callable[[Packed, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From a row, its log-probabilities and its entropy, to its loss and its SUMS."""


class Assembly(NamedTuple):
    """A weight that this rank is about to gather."""

    missing: list[tuple[torch.Tensor, int]]
    """Room for each shard that it lacks, with the rank that sends it."""
    finish: Callable[[], dict[str, torch.Tensor]]
    """Gives the Hugging Face tensors, once those have arrived."""


class Weights(ABC):
    """Moves weights between a sharded model and whole Hugging Face tensors. All ranks make the same calls, in order."""

    weights: list[Weight]

    def load(self, model: Path) -> None:
        """The folder's tensors must have been checked against the model."""
        stored = stored_tensors(model)
        self.take(self.weights, lambda name: read_tensor(stored[name]))

    @abstractmethod
    def take(self, weights: Iterable[Weight], read: Callable[[str], torch.Tensor]) -> None:
        """Keeps this rank's shards of the Hugging Face tensors that `read` gives."""

    @torch.no_grad()
    def gather(self, wanted: Mapping[int, Sequence[Weight]]) -> dict[str, torch.Tensor]:
        """Brings each rank the weights that it wants, all at once. Gives this rank's as Hugging Face tensors."""
        assemblies = [self._assembly(weight) for weight in wanted.get(dist.get_rank(), ())]
        self._exchange(wanted, assemblies)
        tensors: dict[str, torch.Tensor] = {}
        while assemblies:  # each frees its shards as it goes
            tensors |= assemblies.pop(0).finish()
        return tensors

    def part_checksums(self, parts: Sequence[str]) -> list[int]:
        wanted, ranks = set(parts), dist.get_world_size()
        weights = [[weight] for weight in self.weights if not wanted.isdisjoint(map(part_of, weight.parts))]
        rounds = (dict(enumerate(weights[first : first + ranks])) for first in range(0, len(weights), ranks))
        own = part_checksums((each for one in rounds for each in self.gather(one).items()), parts)
        return [sum(each) for each in zip(*from_all_ranks(own), strict=True)]

    def _exchange(self, wanted: Mapping[int, Sequence[Weight]], assemblies: Sequence[Assembly]) -> None:
        transfers = [dist.P2POp(dist.irecv, room, rank) for each in assemblies for room, rank in each.missing]
        for rank, weights in wanted.items():
            for weight in weights if rank != dist.get_rank() else ():
                transfers += [dist.P2POp(dist.isend, shard, rank) for shard in self._shards_for(rank, weight)]
        # HCCL allows a batch only one send to each rank, and one receive from it.
        batches = in_distinct_batches(transfers, lambda transfer: (transfer.op, transfer.peer))
        for work in [work for batch in batches for work in dist.batch_isend_irecv(batch)]:
            work.wait()

    @abstractmethod
    def _assembly(self, weight: Weight) -> Assembly: ...

    @abstractmethod
    def _shards_for(self, rank: int, weight: Weight) -> list[torch.Tensor]:
        """What that rank's assembly expects from this one, in its order."""


class Engine(ABC):
    """All ranks make the same calls, each with the groups of its own share of the batch."""

    weights: Weights
    forward_backward: ForwardBackward
    reference: ForwardBackward | None = None

    def __init__(self, settings: TrainerSettings, device: torch.device) -> None:
        self.device = device
        self.offloader = Offloader(device)
        self._settings = settings

    @property
    def operations(self) -> int:
        """The floating-point operations of all ranks so far, as `Work` counts them."""
        return self.forward_backward.operations + (self.reference.operations if self.reference else 0)

    def score(self, groups: Sequence[PromptGroup], tokens: int, reference: bool = False) -> torch.Tensor:
        """The log-probabilities of the share's `tokens`, as `ForwardBackward.score` gives them."""
        model = self.reference if reference else self.forward_backward
        assert model, "the batch must bring the reference's log-probabilities"
        return model.score(groups, tokens)

    def backward(self, groups: Sequence[PromptGroup], loss: Loss) -> tuple[torch.Tensor, dict[str, float]]:
        """Finds the gradient. Gives the total SUMS, and figures of the whole update, with `grad_norm` among them."""
        sums = torch.zeros(len(SUMS), device=self.device)

        def count(packed: Packed, logprobs: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
            value, more = loss(packed, logprobs, entropy)
            sums.add_(more)
            return value

        self.forward_backward.routing.reset()
        norm = self._find_gradient(groups, count)
        return self.forward_backward.total(sums), {"grad_norm": norm, **self.forward_backward.routing.balance()}

    @abstractmethod
    def _find_gradient(self, groups: Sequence[PromptGroup], finish: Finish) -> float:
        """Returns the gradient's norm."""

    @abstractmethod
    def update(self, learning_rate: float) -> None: ...

    def end_step(self) -> None:
        return None

    @abstractmethod
    def offload(self, keep_weights: bool) -> None:
        """Frees the device's memory until `offloader.restore` is called."""
