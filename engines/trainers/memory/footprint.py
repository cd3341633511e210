"""The memory that one process holds on its device, and what a back end needs in order to estimate it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

from reprise.artifacts.recipe.schema import Precision, Recipe
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.accelerators import host_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.models.param_count import ParamCount
from reprise.engines.rl.methods import Method
from reprise.engines.sync.plan import bucket_bytes

GIB = 1 << 30
FLOAT = 4

Part = Literal[
    "weights", "gradients", "optimizer", "reference", "activations", "logits", "buffers", "kv_cache", "states", "sync"
]
Usage = Mapping[Part, float]
"""The bytes of each part that are held at the same time."""


@dataclass(frozen=True)
class Footprint:
    held: Usage
    """What is held all the time."""
    peaks: Sequence[Usage]
    """What comes on top of that, at each time when the total could be at its highest."""
    offloaded: Usage = field(default_factory=dict)
    """What is held in the host's memory."""

    @cached_property
    def peak(self) -> int:
        return round(sum(self.held.values()) + max(sum(each.values()) for each in self.peaks))

    @property
    def host(self) -> int:
        return round(sum(self.offloaded.values()))

    @property
    def parts(self) -> dict[Part, int]:
        """The most that each ever takes. They add up to more than the peak."""
        return {part: size for part in get_args(Part) if (size := self.most(part))}

    def most(self, *parts: Part) -> int:
        return round(sum(self.held.get(part, 0) + max(each.get(part, 0) for each in self.peaks) for part in parts))


def beside(more: Usage, peaks: Sequence[Usage]) -> list[Usage]:
    """Adds `more` to each of them."""
    return [{part: each.get(part, 0) + more.get(part, 0) for part in {*each, *more}} for each in peaks]


@dataclass(frozen=True)
class Workload:
    """One phase of a recipe, with the sizes of its models and its sequences."""

    recipe: Recipe
    model: ParamCount
    reference: ParamCount
    """The teacher if there is one, and else the model."""
    accelerator: Accelerator
    precision: Precision
    method: Method
    prompt_tokens: int
    example_tokens: int
    """The tokens of the longest prompt with its response."""
    trains: bool

    @property
    def is_supervised(self) -> bool:
        """In SFT, the generators start only for the evaluation, when the trainer has gone."""
        return self.recipe.algorithm.is_supervised

    @property
    def sync(self) -> str | None:
        """How weights reach the replicas, if they ever do."""
        return self.recipe.rollout.sync if self.trains and not self.is_supervised else None

    @property
    def itemsize(self) -> int:
        """The bytes of one number in the model's precision."""
        return FLOAT if self.precision == "float32" else FLOAT // 2

    @property
    def on_host(self) -> bool:
        """Whether the devices are the host's own processors."""
        return self.accelerator.torch_device == host_accelerator().torch_device

    @property
    def copies_to_reduce(self) -> bool:
        """gloo sums a copy of the gradients, where the vendors' collectives work in place."""
        return self.accelerator.collective_backend == "gloo"

    @property
    def holds_reference(self) -> bool:
        """Whether the reference model is on the trainer's devices."""
        return self.method.needs_reference and not self.recipe.placement.reference.devices

    @property
    def trained_parameters(self) -> int:
        train = self.recipe.train
        if train.lora.rank:
            return sum(count * layer.adapters(train.lora) for layer, count in Counter(self.model.layers).items())
        return self.model.parameters - self.model.tower * train.freeze_vision


@dataclass(frozen=True)
class TrainerMemory(ABC):
    """A back end's estimate for a workload. Sizes are in bytes, and there is a footprint for each pipeline stage."""

    job: Workload

    @abstractmethod
    def trainer(self) -> list[Footprint]: ...

    @abstractmethod
    def ref_worker(self, model: ParamCount, layout: Parallel) -> list[Footprint]: ...

    @abstractmethod
    def checkpoint(self) -> int: ...

    @abstractmethod
    def largest_tensor(self) -> int:
        """In parameters."""

    def receiving(self) -> int:
        """What a rank that receives a weight sync holds beside its model: the last bucket, this one and the next."""
        return 3 * self._bucket()

    def _sending(self) -> int:
        """What a trainer's rank holds in a weight sync: a bucket in pieces, the same flat, and the one under way."""
        return 3 * self._bucket()

    def _bucket(self) -> int:
        """A tensor is never cut to fit one."""
        job = self.job
        usual = bucket_bytes(job.itemsize * job.model.parameters, job.recipe.train.parallel.ranks, job.accelerator)
        return max(usual, job.itemsize * self.largest_tensor()) if job.sync else 0
