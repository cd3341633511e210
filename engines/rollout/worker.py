"""The rollout worker: the part of a replica that turns the driver's requests into graded groups.

Each replica has one, in the actor that runs its server. So prompts, tokens, episodes and rewards are handled by as
many processes as there are replicas, and the driver gets only each group's summary.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import pyarrow as pa

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.formats.jobs import EvaluateJob, TrainJob
from reprise.artifacts.formats.rollouts import Sample, to_table
from reprise.engines.agents.runner import running_agent
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.sessions import LocalSession, LocalSessions
from reprise.engines.rewards.grader import Grader
from reprise.engines.rollout.groups import Summary, summarise
from reprise.engines.rollout.sampler import Sampler
from reprise.engines.system.stored import Stored


@dataclass(frozen=True)
class WorkerSettings:
    job: TrainJob | EvaluateJob
    tokenizer: Path
    """A model's folder."""
    checks_services: bool
    """Whether it tries the reward's services as it starts. One replica of a job does."""


@dataclass(frozen=True)
class GroupRequest:
    prompts: Path
    place: int
    """The prompt's place in that file."""
    group: int
    """As `Sample.group`."""
    seed: str
    sampling: Sampling
    samples: int
    for_training: bool = False
    expects_right: bool | None = None
    """As in `Sampler.group`."""
    adjust: Callable[[int, list[Sample]], list[Sample]] | None = None
    """Changes the graded group, given its number."""


class Report(NamedTuple):
    """What the driver hears of a group."""

    responses: list[Summary]
    example: str
    usage: dict[str, float]
    """What the worker has used of the reward's services since its last report."""
    warnings: list[str]


class RemoteWorker(Protocol):
    """A `RolloutWorker`, as the driver calls it."""

    async def sample(self, request: GroupRequest, session: int, replicas: int) -> tuple[Report, Stored[pa.Table]]: ...


class RolloutWorker:
    def __init__(self, sampler: Sampler, warnings: list[str]) -> None:
        """What is added to `warnings` goes out with the next report."""
        self._sampler = sampler
        self._warnings = warnings
        self._prompts = cache(read_prompts)

    @classmethod
    @asynccontextmanager
    async def running(cls, settings: WorkerSettings, on_node: int = 1) -> AsyncIterator["RolloutWorker"]:
        """`on_node` is the most replicas that this node may have."""
        job, warnings = settings.job, list[str]()
        grader = Grader(job.reward, job.pool.timeout_seconds, settings.checks_services, on_node, in_job=True)
        async with grader, running_agent(job, warnings.append) as agent:
            tokenizer = Tokenizer(settings.tokenizer, job.model.template_options)
            yield cls(Sampler(tokenizer, grader, job.rollout, agent), warnings)

    async def sample(
        self, sessions: LocalSessions, request: GroupRequest, session: int, replicas: int
    ) -> tuple[Report, pa.Table]:
        """`replicas` is the number of those that share the job's limits on the reward's services."""
        grader, prompt = self._sampler.grader, self._prompts(request.prompts)[request.place]
        grader.share_limits(replicas)
        samples = await self._sampler.group(
            LocalSession(sessions, session),
            request.group,
            prompt,
            request.seed,
            request.sampling,
            request.samples,
            for_training=request.for_training,
            expects_right=request.expects_right,
        )
        if request.adjust:
            samples = request.adjust(request.group, samples)
        report = Report(*summarise(samples), grader.take_usage(), self._warnings.copy())
        self._warnings.clear()
        return report, to_table(samples)
