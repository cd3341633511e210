"""Greedy answers to a held-out set, one for each row."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from reprise.artifacts.data.prompts import Prompt
from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import EventLog
from reprise.artifacts.rollouts import Sample, is_right
from reprise.engines.concurrency import Background
from reprise.engines.generators.base import Sampling
from reprise.engines.rl.sampler import Sampler

_SECONDS_BETWEEN_REPORTS = 60


def greedy(sampler: Sampler, max_new_tokens: int) -> Sampler:
    return replace(sampler, sampling=Sampling(max_new_tokens, 0, sampler.sampling.stop_ids), samples_per_prompt=1)


async def answer_all(
    sampler: Sampler, prompts: Sequence[Prompt], seconds: int, events: EventLog, who: str
) -> list[Sample]:
    """`seconds` bounds the wait for each answer."""
    background, reported = Background(), time.monotonic()

    async def answer() -> list[Sample]:
        nonlocal reported
        groups = []
        for number, prompt in enumerate(prompts):
            if time.monotonic() - reported > min(seconds, _SECONDS_BETWEEN_REPORTS):
                events.progress(f"{who} has begun {number} of {len(prompts)} rows")
                reported = time.monotonic()
            seat = await asyncio.wait_for(sampler.seat(), seconds)
            groups.append(background.start(sampler.group(seat, number, prompt, seed="greedy")))
        return [sample for group in groups for sample in await asyncio.wait_for(group, seconds)]

    try:
        return await background.run(answer())
    except asyncio.TimeoutError:
        raise EngineError(
            f"A held-out answer took more than {seconds} s. If it needs that, raise `pool.timeout_seconds`."
        ) from None


def accuracy(samples: Sequence[Sample]) -> float:
    return fmean(is_right(sample.reward) for sample in samples)
