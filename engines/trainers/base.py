"""What the training loop needs from a trainer, and from a worker that holds a reference model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from reprise.engines.rl.methods import Method
from reprise.engines.sync.plan import Bucket, Link, Route

if TYPE_CHECKING:
    from reprise.artifacts.data.tokens.prompts import Prompt
    from reprise.artifacts.recipe.schema import Precision
    from reprise.artifacts.recipe.sections.train import Train
    from reprise.engines.trainers.shares import DataRank, Logprobs, Outline, Rows, Share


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
    sync_timeout_seconds: int = 300
    colocated: bool = False
    holds_reference: bool = True
    """False if the reference's log-probabilities come with the batch."""
    teacher: Path | None = None
    """In distillation, it takes the starting model's place as the reference."""

    def of_reference(self) -> TrainerSettings:
        return replace(self, model=self.teacher or self.model)


@dataclass
class Progress:
    """Where a trainer stands in its learning-rate schedule."""

    horizon: int
    """The step at which the decay ends. It is fixed at the first start."""
    updates: int = 0
    """Including those that were skipped."""
    skipped: int = 0
    skipped_in_a_row: int = 0


class Sent(NamedTuple):
    """The outcome of a weight sync on the trainer's side."""

    checksums: dict[str, int]
    """Of the parts that were to be checked."""
    failures: dict[str, str]
    """The reason for each receiver that did not get the weights."""


class Trainer(Protocol):
    """One rank. Every rank gets every call. Where one has responses or examples, they are the rank's own share."""

    def data_rank(self) -> DataRank: ...

    def plan_step(self, outline: Outline) -> list[list[int]]:
        """Begins an RL step. Rank 0 gives the responses that each of the step's updates needs."""

    def step(self, share: Share, time_share: float = 0.0) -> dict[str, float]:
        """Makes that step. `time_share` is the spent share of the time budget. Returns the whole batch's metrics."""

    def fine_tune(self, examples: Sequence[Prompt], tokens: int, time_share: float = 0.0) -> dict[str, float]:
        """One SFT step: a single update on the cross-entropy of a batch in which `tokens` carry loss."""

    def summed_loss(self, examples: Sequence[Prompt]) -> float:
        """The examples' cross-entropy, summed over the tokens in their loss masks."""

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first."""

    def score_batch(self, rows: list[Rows], by_reference: bool) -> Logprobs:
        """The log-probability of each token that the model wrote, at the sampling temperature."""

    def peak_rate(self) -> float:
        """Measures the peak floating-point operations a second of a whole device in this precision, for MFU."""

    def checksums(self) -> dict[str, int]:
        """The checksum of each weight, by its label, and of the optimizer's state."""

    def begin_save(self, folder: Path) -> None:
        """Returns when training can go on without changing what is saved."""

    def finish_save(self, wait: bool) -> bool:
        """Whether the save is whole. Raises EngineError if it failed."""

    def load(self, folder: Path) -> Progress: ...

    def plan_sync(self, lanes: int) -> list[Bucket]:
        """Cuts the weights into buckets, and divides the ranks into lanes. The methods below need it."""

    def open_sync_links(self, routes: Mapping[str, Sequence[Route]], hosts: Sequence[str]) -> dict[str, list[Link]]:
        """The sender of each receiver's route in each lane starts to listen. `hosts` has each rank's address."""

    def join_sync_links(self, receivers: Sequence[str]) -> dict[str, str]:
        """Returns when they have joined too, with the reason for each that has not."""

    def close_sync_links(self, receiver: str) -> None: ...

    def send_weights(self, receivers: Sequence[str], checked: Sequence[str]) -> Sent:
        """Sends all buckets over the links, and sums the `checked` parts."""

    def write_weights(self, folder: Path, whole: bool, checked: Sequence[str]) -> Sent:
        """Writes the buckets `whole`, or else what has changed since the last call."""

    def release_memory(self, keep_weights: bool) -> None:
        """Offloads to the host, so that a colocated generator has the device. Kept weights can still be sent."""

    def restore_memory(self) -> None: ...


class RefWorker(Protocol):
    """One rank of a model that is not trained: the reference, or a copy of the policy. It is called as a Trainer is."""

    def data_rank(self) -> DataRank: ...

    def score(self, rows: list[Rows], replays: bool) -> Logprobs:
        """As `Trainer.score_batch`. `replays` keeps the generator's choice of experts, which suits only the policy."""

    def logprobs(self, token_ids: Sequence[int]) -> list[float]: ...

    def part_checksums(self, parts: Sequence[str]) -> list[int]: ...

    def join_sync(self, links: Sequence[Link]) -> None: ...

    def receive(self, folder: Path | None) -> None:
        """Takes the trainer's weights from the folder, or else from the links."""
