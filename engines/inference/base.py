"""What the loop and the evaluation need from a generator."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Protocol

from pydantic import Field

from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.section import RawSettings
from reprise.engines.models.flops import Work
from reprise.engines.system.access import new_key
from reprise.engines.system.transfer import Bucket, Rendezvous

# SGLang shortens an answer that would come within a few tokens of its context length.
CONTEXT_MARGIN = 8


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
    tensor: int = 1
    concurrency: int = 64
    starts_empty: bool = False
    """With random weights, so that a tensor that a sync misses cannot pass for the trainer's."""
    releases_memory: bool = False
    shares_cores: bool = False
    records_experts: bool = False
    raw: RawSettings = field(default_factory=dict)
    backend: str = "sglang"
    key: Annotated[str, Field(exclude=True)] = field(default_factory=new_key, repr=False, compare=False)


@dataclass(frozen=True)
class Sampling:
    """Whatever the cuts, a log-probability is that of the whole distribution at the temperature, as in the trainer."""

    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    stop_ids: tuple[int, ...]
    top_p: float = 1.0
    top_k: int | None = None
    with_experts: bool = False


@dataclass(frozen=True)
class Completion:
    token_ids: Sequence[int]
    """With the stop token, if the model wrote one."""
    logprobs: Sequence[float]
    versions: Sequence[int]
    cut_off: bool
    experts: bytes | None = None
    """As `Sample.experts`, if they were asked for. After an update, all are the new weights' choice."""


Complete = Callable[..., Awaitable[Completion]]
"""As `Generator.complete`."""


class Receiver(Protocol):
    """Whatever takes the trainer's weights. A call that fails raises EngineError."""

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first."""

    async def part_checksums(self, parts: Sequence[str]) -> list[int]:
        """Of what it holds, summed over its ranks."""

    async def join_sync_group(self, rendezvous: Rendezvous) -> None: ...

    async def begin_update(self) -> None:
        """Stops all other work, and forgets what it has cached."""

    async def receive(self, bucket: Bucket, version: int) -> None: ...

    async def load(self, model: Path, version: int) -> None:
        """Takes the weights of a Hugging Face folder with the same architecture."""

    async def end_update(self) -> None:
        """Unfinished requests go on under the new weights."""


class Generator(Receiver, Protocol):
    async def prefill(self, prompt: Sequence[int], *images: str) -> None:
        """Equal prompts that arrive together share no work, unless the prompt is in the cache first."""

    async def complete(self, prompt: Sequence[int], sampling: Sampling, seed: int, *images: str) -> Completion:
        """`images` are files on the shared storage. The prompt has all the tokens of each."""

    def take_work(self) -> Work:
        """What it has computed since the last call, for the requests that have come back."""

    async def ping(self) -> None:
        """Returns once the process that generates has answered."""

    async def release_memory(self) -> None:
        """Stops generating, and gives up its weights and its cache. The next update brings both back."""
