"""What the loop needs from a trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from reprise.artifacts.recipe.schema import Precision, Train
from reprise.engines.rl.methods import Method

SYNC_GROUP = "reprise_weights"


@dataclass(frozen=True)
class TrainerSettings:
    model: Path
    accelerator: str
    precision: Precision
    train: Train
    method: Method
    temperature: float
    seed: int
    timeout_seconds: int


@dataclass
class Progress:
    """Where a trainer stands in its learning-rate schedule."""

    horizon: int
    """The step at which the decay ends. It is fixed at the first start."""
    updates: int = 0
    """The skipped ones too."""
    skipped: int = 0
    skipped_in_a_row: int = 0


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    size: int


@dataclass(frozen=True)
class Bucket:
    """Hugging Face tensors that are sent together, in this order."""

    shapes: dict[str, tuple[int, ...]]
    precision: Precision


class Trainer(Protocol):
    """One rank. Every rank gets every call, with the same arguments, and rank 0's result counts."""

    def step(self, batch: pa.Table) -> dict[str, float]:
        """Trains on a table of rollouts. Returns the metrics."""

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first."""

    def checksums(self) -> dict[str, int]:
        """Of each weight, by its label in the weight map, and of the optimizer's state."""

    def begin_save(self, folder: Path) -> None:
        """Returns when training can go on without changing what is saved."""

    def finish_save(self, wait: bool) -> bool:
        """Whether the save is whole. Raises EngineError if it failed."""

    def load(self, folder: Path) -> Progress: ...

    def open_sync_group(self, host: str, receivers: int) -> Rendezvous | None:
        """Rank 0 starts to listen, and says where."""

    def join_sync_group(self) -> None:
        """Returns when the receivers have joined too."""

    def buckets(self) -> list[Bucket]: ...

    def send(self, bucket: int) -> None: ...


class Ranks(Protocol):
    """All ranks of a trainer, as the driver sees them."""

    host: str
    """Rank 0's address."""

    async def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of Trainer on every rank, and gives rank 0's result."""
