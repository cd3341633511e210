"""What the loop and the evaluation need from a generator."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from reprise.artifacts.recipe.schema import Precision
from reprise.engines.trainers.base import Bucket, Rendezvous


@dataclass(frozen=True)
class GeneratorSettings:
    model: Path
    accelerator: str
    precision: Precision
    context_tokens: int
    cache_tokens: int
    busy_processes: int
    timeout_seconds: int
    log: Path


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    stop_ids: tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """With the stop token, if the model wrote one."""
    logprobs: list[float]
    versions: list[int]
    cut_off: bool


class Generator(Protocol):
    async def generate(self, prompt: Sequence[int], sampling: Sampling, seeds: Sequence[int]) -> list[Completion]:
        """One completion of the prompt for each seed."""

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first."""

    async def join_sync_group(self, rendezvous: Rendezvous) -> None: ...

    async def begin_update(self) -> None:
        """Stops generating. Unfinished requests go on under the new weights."""

    async def receive(self, bucket: Bucket, version: int) -> None: ...

    async def end_update(self) -> None: ...

    async def load(self, model: Path) -> None:
        """Takes the weights of a Hugging Face folder with the same architecture."""
