"""What the loop needs from a trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from reprise.artifacts.recipe.schema import Algorithm, Precision, Train

SYNC_GROUP = "reprise_weights"


@dataclass(frozen=True)
class TrainerSettings:
    model: Path
    accelerator: str
    precision: Precision
    train: Train
    algorithm: Algorithm
    temperature: float
    seed: int
    timeout_seconds: int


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
        """One optimizer step on a table of rollouts. Returns its metrics."""

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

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
