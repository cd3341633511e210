"""The interface of a generator (an inference engine), as training, evaluation and serving use it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple, Protocol

from pydantic import Field

from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.base import RawSettings
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.models.flops import Work
from reprise.engines.sync.plan import Link
from reprise.engines.system.access import new_key

# SGLang shortens a response that would come within a few tokens of its context length.
CONTEXT_MARGIN = 8


def fixed_cache_tokens(asked: int | None, accelerator: Accelerator, longest: int) -> int | None:
    """The size of a KV cache for `rollout.cache_tokens`, or None if it takes free memory."""
    return asked or (accelerator.cache_tokens and max(accelerator.cache_tokens, longest))


def memory_share(colocated: bool) -> float:
    """Of a device, what an engine may fill if its cache takes free memory.

    The rest is for a weight sync, and for the context and the collectives that a colocated trainer cannot offload.
    """
    return 0.7 if colocated else 0.8


@dataclass(frozen=True)
class GeneratorSettings:
    """What one replica's server is started with."""

    model: Path
    accelerator: str
    precision: Precision
    context_tokens: int
    cache_tokens: int | None
    busy_processes: int
    timeout_seconds: int
    log: Path
    tensor: int = 1
    concurrency: int = 64
    starts_empty: bool = False
    """Start with random weights, so that a tensor which the first weight sync misses is noticed."""
    releases_memory: bool = False
    shares_cores: bool = False
    records_experts: bool = False
    raw: RawSettings = field(default_factory=dict)
    backend: str = Rollout().backend
    key: Annotated[str, Field(exclude=True)] = field(default_factory=new_key, repr=False, compare=False)

    @property
    def longest(self) -> int:
        """The engine's context length."""
        return self.context_tokens + CONTEXT_MARGIN

    @property
    def fixed_cache_tokens(self) -> int | None:
        return fixed_cache_tokens(self.cache_tokens, find_accelerator(self.accelerator), self.longest)


class CacheLayout(NamedTuple):
    """What an engine allocates for one layer of its KV cache, after its rounding."""

    tokens: int
    state_bytes: float
    """For each request, in a layer with linear attention."""
    states_ratio: float = 0.0
    """All states together take at least this much for each byte of keys and values."""


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters. As in the trainer, log-probabilities have the temperature, and neither top-p nor top-k."""

    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    stop_ids: tuple[int, ...]
    top_p: float = 1.0
    top_k: int | None = None
    with_experts: bool = False


@dataclass(frozen=True)
class Completion:
    """The tokens that a generator wrote for one prompt."""

    token_ids: Sequence[int]
    """With the stop token, if the model wrote one."""
    logprobs: Sequence[float]
    versions: Sequence[int]
    """The weight version that wrote each token. In a partial rollout, there are several."""
    cut_off: bool
    experts: bytes | None = None
    """As `Sample.experts`, if they were asked for. After an update, all are the new weights' choice."""


Complete = Callable[..., Awaitable[Completion]]
"""As `Generator.complete`."""


class Receiver(Protocol):
    """The receiving end of weight sync: a generator, or a copy of the policy. A call that fails raises EngineError."""

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first."""

    async def part_checksums(self, parts: Sequence[str]) -> list[int]:
        """Checksums of these parts of the weights that it holds, summed over its ranks."""

    async def join_sync(self, links: Sequence[Link]) -> None: ...

    async def begin_update(self) -> None:
        """Stops all other work, and forgets what it has cached."""

    async def receive(self, version: int, folder: Path | None) -> None:
        """Takes all of the trainer's weights from the folder, or else from the links."""

    async def end_update(self) -> None:
        """Unfinished requests go on under the new weights."""


class Generator(Receiver, Protocol):
    async def load(self, model: Path, version: int) -> None:
        """Takes the weights of a Hugging Face folder with the same architecture."""

    async def prefill(self, prompt: Sequence[int], *images: str) -> None:
        """Puts a prompt in the prefix cache, so that the requests of a group do not each read it."""

    async def complete(self, prompt: Sequence[int], sampling: Sampling, seed: int, *images: str) -> Completion:
        """`images` are files on the shared storage. The prompt has all the tokens of each."""

    def take_work(self) -> Work:
        """What it has computed since the last call, for the requests that have come back."""

    async def ping(self) -> None:
        """Returns once the process that generates has replied."""

    async def release_memory(self) -> None:
        """Stops generating, and gives up its weights and its cache. The next update brings both back."""


class Progress(NamedTuple):
    """What a replica has done since it last said so."""

    finished: list[int]
    """For each response that it has finished, the number of its session."""
    tokens: int
    work: Work
    is_generating: bool


class RemoteGenerator(Generator, Protocol):
    """A replica as a job's driver sees it. Its work is counted in `progress`, and not by `take_work`."""

    async def progress(self) -> Progress:
        """Waits for news."""
