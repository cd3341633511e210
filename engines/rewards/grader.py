"""Grades responses, many at a time, and counts those that get no reward."""

import asyncio
import os
import re
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from functools import cache, partial

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, ServiceReward, Submission, readable
from reprise.engines.rewards.composite import awaited_part, combined, ranked_part
from reprise.engines.rewards.registry import for_source, make_rewards
from reprise.engines.rewards.workers import Workers
from reprise.engines.system.concurrency import together

_WINDOW = 1000
# A share is taken of at least this many responses, so that one unlucky group does not end a run at its start.
_FEWEST = 200
_CAUSES_SHOWN = 3


class Grader:
    """Asks services from this process, which has their limits and caches. Other parts go to `Workers`."""

    def __init__(
        self, reward: Reward, start_seconds: float, checks_services: bool = True, on_node: int = 1, in_job: bool = False
    ) -> None:
        """`on_node` is the number of graders that divide this machine's cores. A job's services have been tried."""
        self._reward = reward
        self._in_job = in_job
        self._checks_services = checks_services
        rewards = make_rewards(reward)
        self._for_source = cache(partial(for_source, rewards))
        self._services = {key: each for key, each in rewards.items() if isinstance(each, ServiceReward)}
        self._in_workers = [key for key in rewards if key not in self._services]
        self._workers = Workers(reward, self._in_workers, start_seconds)
        self._cores = asyncio.Semaphore(max(1, len(os.sched_getaffinity(0)) // on_node))
        self._taken = Counter[str]()

    async def __aenter__(self) -> "Grader":
        """A reward that cannot work fails here, before anything is generated."""
        async with AsyncExitStack() as stack:
            try:
                for each in self._services.values():
                    each.connect(self._reward)
                    each.client.has_worked = self._in_job
                    stack.push_async_callback(each.client.close)
                    if each.is_checked_by_each_job and self._checks_services:
                        await each.check_service()
            except InputError as error:
                raise EngineError(str(error)) from None
            stack.push_async_callback(self._workers.stop)
            if self._in_workers:
                await self._workers.start()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def share_limits(self, graders: int) -> None:
        """Keeps to its part of each service's limits, which that many graders of the job have together."""
        for each in self._services.values():
            each.client.sharers = graders

    @property
    def ranks_groups(self) -> bool:
        """Whether training must give a group's responses to `grade_group`, since a judge compares them."""
        return any(each.options.rank_groups for each in self._services.values())

    async def grade(self, submission: Submission) -> Grade:
        """Its own score, which no other response bears on."""
        return await self._grade(submission, {})

    async def grade_group(self, submissions: Sequence[Submission], seed: str) -> list[Grade]:
        """For responses to one prompt, in training. Their scores may be comparable only with each other."""
        ranked: list[dict[str, Grade]] = [{} for _ in submissions]
        for key, each in self._services.items():
            if submissions and each.options.rank_groups and each.options.grades(submissions[0].source):
                for known, grade in zip(ranked, await ranked_part(key, each, submissions, seed), strict=True):
                    known[key] = grade
        return await together(map(self._grade, submissions, ranked))

    async def _grade(self, submission: Submission, known: dict[str, Grade]) -> Grade:
        try:
            rewards = self._for_source(submission.source)
        except InputError as error:
            return Grade(None, readable(str(error)))
        grades = dict(known)
        if keys := [key for key in self._in_workers if key in rewards]:
            async with self._cores if any(rewards[key].fills_a_core for key in keys) else nullcontext():
                grades.update(zip(keys, await self._workers.grade(keys, submission), strict=True))
        # No service is paid for a response that has lost its score already.
        if failure := next((each for each in grades.values() if each.error), None):
            return failure
        if asked := {key: each for key, each in self._services.items() if key in rewards and key not in known}:
            answers = await together(awaited_part(key, each, each(submission)) for key, each in asked.items())
            grades.update(zip(asked, answers, strict=True))
        return combined(rewards, grades, submission.cut_off)

    def take_usage(self) -> dict[str, float]:
        """Metrics: each service's requests and tokens since the last call."""
        totals = Counter[str]()
        for each in self._services.values():
            totals.update({f"usage/{each.options.title}/{name}": count for name, count in each.client.usage.items()})
        before, self._taken = self._taken, totals
        return {name: count - before[name] for name, count in totals.items()}


def describe_usage(usage: Mapping[str, float]) -> str:
    """Those metrics, with a line for each service."""
    counts: dict[str, list[str]] = {}
    for metric, count in usage.items():
        title, _, name = metric.removeprefix("usage/").rpartition("/")
        counts.setdefault(title, []).append(f"{name.replace('_', ' ')} {count:,}")
    return "\n".join(f"{title}: {', '.join(own)}" for title, own in counts.items())


class Failures:
    """Counts the responses that got no reward, warns of them, and stops the stage if they are too many."""

    def __init__(
        self, max_share: float, events: EventLog, key: str = "reward.max_failure_share", noun: str = "responses"
    ) -> None:
        """For messages, `key` is the recipe key that holds `max_share`, and `noun` is what is counted, as a plural."""
        self._max_share = max_share
        self._events = events
        self._key = key
        self._noun = noun
        self._latest: deque[bool] = deque(maxlen=_WINDOW)
        self._errors: deque[tuple[str, int]] = deque(maxlen=_WINDOW)
        self._total = 0

    def note(self, grade: Grade, row: int) -> None:
        self._latest.append(grade.error is not None)
        if grade.error is None:
            return
        self._total += 1
        self._errors.append((error := grade.error.rstrip("."), row))
        if self._total.bit_count() == 1:  # at 1, 2, 4, 8 and so on
            self._events.warning(
                f"{self._noun.capitalize()} without a reward so far: {self._total}. "
                f"The last was for row {row + 1}: {error}."
            )
        if sum(self._latest) > self._max_share * max(_FEWEST, len(self._latest)):
            self.require_few(sum(self._latest), len(self._latest))

    def require_few(self, failed: int, responses: int) -> None:
        if failed > self._max_share * responses:
            raise EngineError(
                f"{failed} of {responses} {self._noun} got no reward, which is more than `{self._key}` allows. "
                f"{_most_frequent(list(self._errors)[-failed:])}Fix that, and retry the run."
            )


def _most_frequent(errors: Sequence[tuple[str, int]]) -> str:
    """Errors that differ only in their numbers have one cause, and the last of them stands for it."""
    causes = [re.sub(r"\d+", "", error) for error, _ in errors]
    last = dict(zip(causes, errors, strict=True))
    return "".join(
        f"{count} failed like row {last[cause][1] + 1}: {last[cause][0]}. "
        for cause, count in Counter(causes).most_common(_CAUSES_SHOWN)
    )
