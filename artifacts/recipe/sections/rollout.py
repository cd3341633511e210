"""The recipe's `rollout` and `placement` sections: sampling, staleness, replicas and colocation."""

import shlex
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from reprise.artifacts.recipe.sections.base import Count, RawSettings, Section, Share
from reprise.artifacts.recipe.sections.train import Parallel, Train

# Above this learning rate, a step moves the policy so far that the samples of the step before teach much less.
_MOST_RATE_FOR_STALE_SAMPLES = 5e-6


class Agent(Section):
    """An agent of yours that calls the policy through OpenAI's chat API or Anthropic's messages API."""

    function: str | None = None
    """A function that runs one episode, as `module:function` or `file.py:function`. It may be `async`."""
    command: tuple[str, ...] = ()
    """In place of a function: a program with its arguments, which is started for each episode. No shell reads it."""
    python: str | None = None
    """The Python that runs the function, such as `.venv/bin/python`. Null means that of the engines."""
    directory: str | None = None
    """The agent's working directory. Null means the folder of the recipe that names the function or the command."""
    version: str | None = None
    """Any text, which you change when the agent's prompts, tools or packages change. Without it, stored evaluations
    are never reused."""
    max_prompt_tokens: Count = 4096
    """The longest that the messages and tools of one request may be, in tokens. A longer request is refused with
    `context_length_exceeded`."""
    max_failure_share: Share = 0.5
    """The stage fails once the agent has crashed or hung in a larger share of the episodes."""

    @field_validator("command", mode="before")
    @classmethod
    def _accept_one_line(cls, command: object) -> object:
        return shlex.split(command) if isinstance(command, str) else command

    @model_validator(mode="after")
    def _be_a_function_or_a_command(self) -> "Agent":
        if self.function and self.command:
            raise ValueError("it has both a `function` and a `command`. Remove one")
        if self.python and self.command:
            raise ValueError("`python` is for a `function`. Make it the first word of the `command`")
        return self

    @property
    def is_set(self) -> bool:
        return bool(self.function or self.command)


class Rollout(Section):
    """The generators, which are inference servers that sample responses from the policy."""

    backend: Literal["sglang", "vllm"] = "sglang"
    """The inference engine: SGLang or vLLM."""
    prompts: Count = 8
    """The number of prompts in each training step."""
    samples: Count = 8
    """The group size: the number of responses that are sampled for each prompt."""
    select_prompts: bool = False
    """Prompt selection: prefers prompts that the model sometimes solves to those that it has always or never solved,
    and gives up early on a group whose rewards will be equal. The next run starts with these success rates."""
    max_new_tokens: Count = 256
    """The maximum length of a response, in tokens. A response that reaches it is cut off. With `rollout.episode`, it
    covers all that follows the prompt. With `rollout.agent`, it covers all the model's replies in an episode."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Stop strings. A response ends at the first one that it contains, in training, validation and evaluation."""
    temperature: float = Field(default=1.0, ge=0.01)
    """The sampling temperature. The trainer computes its log-probabilities at the same temperature."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling: only the likeliest tokens whose probabilities add up to this can be sampled. Log-probabilities
    still cover the whole vocabulary, so a value below 1 biases the gradient a little."""
    top_k: int | None = Field(default=None, ge=2)
    """Only this many of the likeliest tokens can be sampled. Null means all tokens."""
    max_staleness: int | None = Field(default=None, ge=0)
    """How many steps off-policy a trained token may be. With 0, training is synchronous and on-policy. Above 0,
    generation overlaps with training, and unfinished responses continue under the new weights (partial rollout). Null
    means 1 at a learning rate of up to 5e-6, and 0 at a higher one."""
    episode: str | None = None
    """Your async function for multi-turn episodes with tools (an agent loop), as `module:function` or
    `file.py:function`. Null means one turn for each prompt."""
    agent: Agent = Agent()
    tool_timeout_seconds: float = Field(default=300.0, gt=0)
    """The longest that an episode or an agent may spend between two of the model's turns, in seconds. An episode
    that takes longer gets no reward."""
    share_event_loop: bool = False
    """Runs a replica's episodes on one event loop, so that they can share async clients but must never block.
    Otherwise each episode has its own thread and event loop."""
    replicas: Count = 1
    """The number of generators, each with its own copy of the model. `reprise scale` changes it while a run trains."""
    tensor: tuple[Count, ...] = Field(default=(1,), min_length=1)
    """The tensor-parallel (TP) size of each replica. A list gives one size for each replica, and its last item holds
    for all further ones."""
    concurrency: Count = 64
    """The most responses that one replica generates at the same time."""
    cache_tokens: Count | None = None
    """The size of each replica's KV cache, in tokens. It must hold the longest prompt with its response. Null takes
    the device's free memory. On a CPU, it means 16,384 tokens, or what that response needs."""
    sync: Literal["broadcast", "disk"] = "broadcast"
    """How the weights reach the replicas. `broadcast` sends them from device to device. `disk` goes through storage
    that all nodes share, and writes only what has changed unless the replicas are colocated."""
    raw: RawSettings = Field(default={})
    """Command-line flags that are passed on to SGLang or vLLM under their own names. A flag that another recipe key
    sets is refused."""

    @field_validator("tensor", mode="before")
    @classmethod
    def _accept_a_single_size(cls, sizes: object) -> object:
        return [sizes] if isinstance(sizes, str | int) else sizes

    @model_validator(mode="after")
    def _have_one_kind_of_episode(self) -> "Rollout":
        if self.episode and self.agent.is_set:
            raise ValueError("it has both an `episode` and an `agent`. Remove one")
        return self

    @property
    def has_episodes(self) -> bool:
        return bool(self.episode) or self.agent.is_set

    def staleness_under(self, train: Train) -> int:
        if self.max_staleness is not None:
            return self.max_staleness
        return int(train.optimizer.learning_rate <= _MOST_RATE_FOR_STALE_SAMPLES)

    def longest_prompt(self, of_the_rows: int) -> int:
        """In tokens. An agent writes its own prompts, whatever the rows have."""
        return max(of_the_rows, self.agent.max_prompt_tokens) if self.agent.is_set else of_the_rows

    def size_of(self, replica: int) -> int:
        return self.tensor[min(replica, len(self.tensor) - 1)]

    def sizes(self, replicas: int) -> list[int]:
        return [self.size_of(replica) for replica in range(replicas)]

    def devices(self, replicas: int) -> int:
        return sum(self.tensor[:replicas]) + self.tensor[-1] * max(0, replicas - len(self.tensor))


class RefWorkerPlacement(Section):
    """Devices for a model that only computes log-probabilities: the reference model, or a copy of the old policy."""

    devices: int = Field(default=0, ge=0)
    """The number of devices that this model has to itself. With 0, the trainer's ranks do its work."""
    tensor: Count = 1
    """The tensor-parallel (TP) size on those devices."""
    pipeline: Count = 1
    """The pipeline-parallel (PP) size on those devices."""

    @property
    def layout(self) -> Parallel:
        return Parallel(data=self.devices // (self.tensor * self.pipeline), tensor=self.tensor, pipeline=self.pipeline)


class Placement(Section):
    """Which roles share devices, and which have their own."""

    colocate: bool = False
    """Colocation: the generators use the trainer's devices, and each side is offloaded while the other works. Otherwise
    the two sides have separate devices (disaggregated)."""
    reference: RefWorkerPlacement = RefWorkerPlacement()
    """Separate devices for the KL reference model or the teacher, which then scores each group as it finishes."""
    old_policy: RefWorkerPlacement = RefWorkerPlacement()
    """Separate devices for a copy of the policy. It computes the old log-probabilities of a step's later updates while
    the trainer makes the first."""
