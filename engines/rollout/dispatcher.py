"""The driver's side of the rollout workers: sends each group to one, and keeps the counts of the whole job."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import cast

import pyarrow as pa

from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.jobs import EvaluateJob, TrainJob
from reprise.artifacts.formats.problems import AGENT
from reprise.artifacts.formats.rollouts import copied
from reprise.engines.inference.base import Generator
from reprise.engines.inference.router import RoutedSession, Router
from reprise.engines.rewards.base import Grade
from reprise.engines.rewards.grader import Failures, describe_usage
from reprise.engines.rollout.groups import Group
from reprise.engines.rollout.worker import GroupRequest, RemoteWorker, Report
from reprise.engines.system.stored import Stored


class FailureCounts:
    """The responses without a reward. The agent's failures and the reward's have a limit each."""

    def __init__(self, job: TrainJob | EvaluateJob, events: EventLog) -> None:
        self._rewards = Failures(job.reward.max_failure_share, events)
        self._agents = Failures(
            job.rollout.agent.max_failure_share, events, "rollout.agent.max_failure_share", "episodes"
        )

    def note(self, error: str | None, row: int) -> None:
        if error and error.startswith(AGENT):
            self._agents.note(Grade(None, error), row)
        else:
            self._agents.note(Grade(0.0), row)
            self._rewards.note(Grade(None, error), row)

    def require_few(self, errors: Sequence[str | None]) -> None:
        """`errors` are those of all the responses to a set."""
        of_agents = [error.startswith(AGENT) for error in errors if error]
        self._agents.require_few(sum(of_agents), len(errors))
        self._rewards.require_few(of_agents.count(False), len(errors))


class Dispatcher:
    def __init__(self, router: Router, job: TrainJob | EvaluateJob, events: EventLog) -> None:
        self.router = router
        self.failures = FailureCounts(job, events)
        self._job = job
        self._events = events
        self._usage, self._taken_usage = Counter[str](), Counter[str]()
        self._warned: set[str] = set()

    def with_own_failures(self) -> "Dispatcher":
        """For work whose failures are not to count against this one's."""
        other = copy(self)
        other.failures = FailureCounts(self._job, self._events)
        return other

    async def group(self, session: RoutedSession, request: GroupRequest) -> Group:
        """The samples stay in the object store."""
        report, table = await session.finish_with(lambda generator: self._ask(generator, session, request))
        self._note(report)
        return Group(report.responses, report.example, table, session.replica.name)

    async def samples(self, session: RoutedSession, request: GroupRequest) -> pa.Table:
        """Brings them to this process, for an evaluation."""

        async def ask_and_fetch(generator: Generator) -> tuple[Report, pa.Table]:
            report, table = await self._ask(generator, session, request)
            return report, copied(await asyncio.to_thread(table))

        report, samples = await session.finish_with(ask_and_fetch)
        self._note(report)
        return samples

    def take_usage(self) -> dict[str, float]:
        """Metrics: each service's requests and tokens since the last call."""
        before, self._taken_usage = self._taken_usage, self._usage.copy()
        return {name: count - before[name] for name, count in self._usage.items()}

    @contextmanager
    def logging_usage(self) -> Iterator[None]:
        """Logs the totals at the end of the block."""
        try:
            yield
        finally:
            if self._usage:
                self._events.progress(describe_usage(self._usage))

    async def _ask(
        self, generator: Generator, session: RoutedSession, request: GroupRequest
    ) -> tuple[Report, Stored[pa.Table]]:
        return await cast(RemoteWorker, generator).sample(request, session.number, max(1, len(self.router.open)))

    def _note(self, report: Report) -> None:
        self._usage.update(report.usage)
        for warning in report.warnings:
            if warning not in self._warned:  # each replica gives the same ones
                self._warned.add(warning)
                self._events.warning(warning)
        for response in report.responses:
            self.failures.note(response.error, response.row)
