"""Fills the buffer beside training: draws a prompt whenever there is room, and keeps or filters its group."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import TypeAlias

import pyarrow as pa

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.checkpoints import DataPosition
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.formats.rollouts import Sample, joined, scored, to_table
from reprise.engines.inference.router import RoutedSession
from reprise.engines.rehearsal.fault_injection import with_made_up_points
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.buffer import Batch, Buffer
from reprise.engines.rollout.prompt_order import PromptOrder
from reprise.engines.rollout.reward_signal import SignalMonitor
from reprise.engines.rollout.sampler import Sampler
from reprise.engines.system.concurrency import Background, Changes
from reprise.engines.trainers.base import Ranks

Group: TypeAlias = pa.Table
"""As Python's lists, a waiting group's tokens would take several times the memory."""


class StoppedError(EngineError):
    pass


class NothingToLearnError(EngineError):
    """Almost every group is filtered."""


class Producer:
    def __init__(
        self,
        job: TrainJob,
        prompts: Sequence[Prompt],
        sampler: Sampler,
        reference: Ranks | None,
        buffer: Buffer[Group],
        has_signal: bool = False,
    ) -> None:
        method = Method.of(job.algorithm, job.rollout)
        self.signal = SignalMonitor(method, job.alarms.no_signal_steps * job.rollout.prompts, has_signal)
        self._job = job
        self._prompts = prompts
        self._order = PromptOrder(len(prompts), job.seed, job.parts)
        self._sampler = sampler
        self._reference = reference
        self._buffer = buffer
        self._changes = Changes()
        self._is_stopped = False
        self._filters_equal = method.dynamic_sampling
        # For each of the latest groups, the reward that all its answers had, or None if they differed.
        self._latest: deque[float | None] = deque(maxlen=job.algorithm.dynamic_sampling.window)

    @property
    def position(self) -> DataPosition:
        return self._buffer.position

    @property
    def filtered(self) -> pa.Table:
        """Since the last batch."""
        return joined(self._buffer.filtered)

    async def run(self, background: Background) -> None:
        while True:
            await self._changes.until(lambda: self._buffer.has_room)
            # The seat comes first, so that no draw ages in a queue.
            seat = await self._sampler.seat()
            background.start(self._produce(seat, self._buffer.draw()))

    def advance(self, version: int) -> None:
        self._buffer.version = version
        self._changes.notify()

    def stop(self) -> None:
        """No further batch is taken."""
        self._is_stopped = True
        self._changes.notify()

    async def stopped(self) -> None:
        await self._changes.until(lambda: self._is_stopped)

    async def take(self) -> Batch[Group]:
        seconds = self._job.pool.timeout_seconds
        try:
            return await asyncio.wait_for(self._changes.until(self._next_batch), seconds)
        except asyncio.TimeoutError:
            problem = f"A batch of rollouts took more than {seconds} s (`pool.timeout_seconds`)"
            if (filtered := len(self._buffer.filtered)) >= self._job.rollout.prompts and self._equal_rewards():
                raise self._nothing_to_learn(f"{problem}, in which {filtered} groups were filtered") from None
            raise EngineError(f"{problem}. If it needs that, raise the limit.") from None

    def _next_batch(self) -> Batch[Group] | None:
        if self._is_stopped:
            raise StoppedError("Training was told to stop.")
        self.signal.require_signal()
        if batch := self._buffer.take():
            return batch
        settings, usable = self._job.algorithm.dynamic_sampling, self._latest.count(None)
        if len(self._latest) == settings.window and usable < settings.min_usable * settings.window:
            raise self._nothing_to_learn(
                f"Only {usable} of the last {settings.window} groups had differing rewards "
                "(`algorithm.dynamic_sampling.min_usable`)"
            )
        return None

    def _equal_rewards(self) -> list[float]:
        return [reward for reward in self._latest if reward is not None]

    def _nothing_to_learn(self, problem: str) -> NothingToLearnError:
        return NothingToLearnError(
            f"{problem}. Where all were equal, they averaged {fmean(self._equal_rewards()):.2f}: "
            "the prompts are too hard or too easy, the answers are cut off, or the reward is wrong."
        )

    async def _produce(self, seat: RoutedSession, draw: int) -> None:
        prompt = self._prompts[self._order.row_of(draw)]
        group = await self._sampler.group(seat, draw, prompt, seed=f"{self._job.seed} {draw}")
        group = with_made_up_points(self._job, draw, group)
        self.signal.note(group)
        if self._is_usable(group):
            self._buffer.finish(draw, to_table(await self._with_reference(group)))
        else:
            self._buffer.filter(draw, to_table(group))
        self._changes.notify()

    def _is_usable(self, group: list[Sample]) -> bool:
        rewards = [sample.reward for sample in scored(group)]
        if len(rewards) < min(2, len(group)):  # failures have a bound of their own
            return False
        if not self._filters_equal:
            return True
        self._latest.append(rewards[0] if len(set(rewards)) == 1 else None)
        return self._latest[-1] is None

    async def _with_reference(self, group: list[Sample]) -> list[Sample]:
        if not self._reference:
            return group
        logprobs = iter(await self._reference.call("score", to_table(scored(group)), False))
        return [
            each
            if each.reward is None
            else replace(each, reference_logprobs=list(islice(logprobs, len(each.logprobs))))
            for each in group
        ]
