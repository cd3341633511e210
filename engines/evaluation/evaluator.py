"""Generates the responses to every evaluation set and harness task, for the export and for the starting model."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.jobs import EvaluateJob, Questions, SetToScore
from reprise.artifacts.formats.problems import EPISODE_COLUMNS
from reprise.engines.evaluation.partial_results import DRAFTS, PartialResults
from reprise.engines.evaluation.requests import read_requests, run_request
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.router import RoutedSession, Router
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.worker import GroupRequest
from reprise.engines.system.concurrency import Background

T = TypeVar("T")
_SECONDS_BETWEEN_REPORTS = 60
_Ask = Callable[[RoutedSession, int], Coroutine[Any, Any, pa.Table]]


@dataclass(frozen=True)
class Evaluator:
    """It generates only what is not stored yet, so a job that is retried goes on where it stopped."""

    job: EvaluateJob
    dispatcher: Dispatcher
    events: EventLog
    serve: Callable[[Path], Awaitable[None]] | None = None
    """Returns when the generators have the weights of that folder. None if they have them already."""

    async def run(self) -> None:
        for questions in [*self.job.sets, *self.job.tasks]:
            await self._generate(questions, "model", self.job.export, questions.responses)
        await self.run_starting_model()

    async def run_starting_model(self) -> None:
        for questions in [*self.job.sets, *self.job.tasks]:
            if questions.baseline:
                await self._generate(questions, "starting model", self.job.model.folder, questions.baseline)

    async def _generate(self, questions: Questions, model: str, weights: Path, target: Path) -> None:
        samples, count, ask = self._set(questions) if isinstance(questions, SetToScore) else self._task(questions)
        who = f"{questions.name}: the {model}"
        with PartialResults(self.job.output / DRAFTS / questions.name / model, target) as results:

            async def ask_and_keep(session: RoutedSession, number: int) -> None:
                results.add(await ask(session, number))

            if numbers := [number for number in range(count) if number not in results.done]:
                if self.serve:
                    await self.serve(weights)
                known = f", after {len(results.done)} in an earlier attempt" if results.done else ""
                self.events.progress(f"{who} responds to {len(numbers)} prompts{known}")
                router, seconds = self.dispatcher.router, self.job.pool.timeout_seconds
                await generate_all(router, samples, numbers, ask_and_keep, seconds, self.events, who)
            else:
                self.events.progress(f"{who}'s responses are stored already")
            if isinstance(questions, SetToScore):
                self.dispatcher.failures.require_few(results.table()["error"].to_pylist())
            results.finish()

    def _set(self, held_out: SetToScore) -> tuple[int, int, _Ask]:
        job, prompts = self.job, read_prompts(held_out.file)
        sampling = Sampling(
            job.max_new_tokens, held_out.temperature, job.model.stop_ids, held_out.top_p, held_out.top_k
        )

        async def ask(session: RoutedSession, number: int) -> pa.Table:
            request = GroupRequest(held_out.file, number, number, f"evaluation {number}", sampling, held_out.samples)
            table = await self.dispatcher.samples(session, request)
            if job.rollout.has_episodes:
                return table.append_column(EPISODE_COLUMNS, pa.repeat(prompts[number].columns, len(table)))
            return table

        return held_out.samples, len(prompts), ask

    def _task(self, task: Questions) -> tuple[int, int, _Ask]:
        requests = read_requests(task.file)

        async def ask(session: RoutedSession, number: int) -> pa.Table:
            return await session.finish_with(partial(run_request, requests[number], number, self.job.model.stop_ids))

        return 1, len(requests), ask


async def generate_all(
    router: Router,
    samples: int,
    numbers: Sequence[int],
    ask: Callable[[RoutedSession, int], Coroutine[Any, Any, T]],
    seconds: int,
    events: EventLog,
    who: str,
) -> list[T]:
    """Calls `ask` for each number, as soon as a replica has room for `samples`. `seconds` bounds each wait."""
    background, reported = Background(), time.monotonic()

    async def ask_each() -> list[T]:
        nonlocal reported
        asked: list[asyncio.Task[T]] = []
        for number in numbers:
            if time.monotonic() - reported > min(seconds, _SECONDS_BETWEEN_REPORTS):
                events.progress(f"{who} has started on {len(asked)} of {len(numbers)} prompts")
                reported = time.monotonic()
            session = await asyncio.wait_for(router.open_session(samples), seconds)
            asked.append(background.start(ask(session, number)))
            asked[-1].add_done_callback(session.leave)  # training may go on after a failure here
        return [await asyncio.wait_for(each, seconds) for each in asked]

    try:
        return await background.run(ask_each())
    except asyncio.TimeoutError:
        raise EngineError(
            f"A held-out response took more than {seconds} s. If it needs that, raise `pool.timeout_seconds`."
        ) from None
