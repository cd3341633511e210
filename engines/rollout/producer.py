"""Generates rollouts beside training: starts a prompt whenever the buffer has room, and keeps or filters its group.

Dynamic sampling (DAPO), which filters groups whose rewards are all equal, is in `Producer._is_usable`.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.checkpoints import Choice, DataPosition
from reprise.artifacts.formats.jobs import TrainJob
from reprise.engines.inference.base import Generator, Sampling
from reprise.engines.inference.router import Replica, RoutedSession
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.buffer import Buffer
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.groups import Group, Summary, responses_of, rewarded
from reprise.engines.rollout.prompt_order import PromptOrder
from reprise.engines.rollout.reward_signal import SignalMonitor
from reprise.engines.rollout.selection import PromptSelector
from reprise.engines.rollout.worker import GroupRequest
from reprise.engines.system.concurrency import Background, Changes


@dataclass(frozen=True)
class Batch:
    """One step's rollouts."""

    groups: list[Group]
    filtered: list[Group]
    """The groups that were left out since the batch before."""
    pending: list[int]
    """The indexes of the prompts that have been started, and are in no batch yet."""
    fair: set[int] | None = None
    """Under prompt selection, the indexes of the prompts that are a fair sample of the data."""

    @property
    def responses(self) -> list[Summary]:
        """With those that were left out."""
        return responses_of([*self.groups, *self.filtered])

    @property
    def fair_responses(self) -> list[Summary]:
        return [each for each in self.responses if self.fair is None or each.group in self.fair]


class StoppedError(EngineError):
    def __init__(self) -> None:
        super().__init__("Training was told to stop.")


class NothingToLearnError(EngineError):
    """Almost every group is filtered."""


class Producer:
    def __init__(
        self,
        job: TrainJob,
        order: PromptOrder,
        dispatcher: Dispatcher,
        with_reference: Callable[[Group], Awaitable[Group]] | None,
        buffer: Buffer[Group],
        has_signal: bool = False,
        selector: PromptSelector | None = None,
    ) -> None:
        self.selector = selector
        self.method = Method.of(job.algorithm, job.rollout)
        self.signal = SignalMonitor(self.method, job.alarms.no_signal_steps * job.rollout.prompts, has_signal)
        self._job = job
        self._order = order
        self._dispatcher = dispatcher
        self._with_reference = with_reference
        self._buffer = buffer
        self._changes = Changes()
        self._is_stopped = False
        self._watched: set[str] = set()
        # For each of the latest groups, the reward that all its responses had, or None if they differed.
        self._latest: deque[float | None] = deque(maxlen=job.algorithm.dynamic_sampling.window)

    @property
    def position(self) -> DataPosition:
        choices = dict(self.selector.choices) if self.selector else {}
        return self._buffer.position.model_copy(update={"choices": choices})

    @property
    def filtered(self) -> list[Group]:
        """The groups that were filtered since the last batch."""
        return self._buffer.filtered

    async def run(self, background: Background) -> None:
        while True:
            await self._changes.until(lambda: self._buffer.has_room)
            # Room on a replica comes first, so that no prompt ages in a queue.
            session = await self._dispatcher.router.open_session(self._job.rollout.samples)
            background.start(self._produce(session, self._request(self._buffer.start_prompt())))

    def advance(self, version: int) -> None:
        """The generators have this weight version, which makes room for further prompts."""
        self._buffer.version = version
        self._changes.notify()

    def stop(self) -> None:
        """Makes `next_batch` raise StoppedError."""
        self._is_stopped = True
        self._changes.notify()

    async def stopped(self) -> None:
        await self._changes.until(lambda: self._is_stopped)

    async def next_batch(self) -> Batch:
        seconds = self._job.pool.timeout_seconds
        try:
            return await asyncio.wait_for(self._changes.until(self._take), seconds)
        except asyncio.TimeoutError:
            problem = f"A batch of rollouts took more than {seconds} s (`pool.timeout_seconds`)"
            if (filtered := len(self._buffer.filtered)) >= self._job.rollout.prompts and self._equal_rewards():
                raise self._nothing_to_learn(f"{problem}, in which {filtered} groups were filtered") from None
            raise EngineError(f"{problem}. If it needs that, raise the limit.") from None

    def _take(self) -> Batch | None:
        if self._is_stopped:
            raise StoppedError
        self.signal.require_signal()
        if taken := self._buffer.take():
            fair = self.selector.settle(chain(*taken)) if self.selector else None
            return Batch(*taken, self._buffer.position.unsettled, fair)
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
            "the prompts are too hard or too easy, the responses are cut off, or the reward is wrong."
        )

    async def _produce(self, session: RoutedSession, request: GroupRequest) -> None:
        prompt_index, group = request.group, await self._dispatcher.group(session, request)
        self.signal.note(group)
        if self._is_usable(group):
            self._buffer.finish(prompt_index, await self._with_reference(group) if self._with_reference else group)
        else:
            self._buffer.filter(prompt_index, group)
        self._watch(session.replica)
        self._changes.notify()

    def _request(self, prompt_index: int) -> GroupRequest:
        job, rollout = self._job, self._job.rollout
        sampling = Sampling(
            rollout.max_new_tokens,
            rollout.temperature,
            job.model.stop_ids,
            rollout.top_p,
            rollout.top_k,
            job.train.replay_experts,
        )
        choice = self.selector.choose(prompt_index) if self.selector else Choice(self._order.row_of(prompt_index), True)
        return GroupRequest(
            job.prompts,
            choice.row,
            prompt_index,
            f"{job.seed} {prompt_index}",
            sampling,
            rollout.samples,
            for_training=True,
            expects_right=choice.expects_right,
        )

    def _watch(self, replica: Replica[Generator]) -> None:
        """The node of a lost replica may be gone with all that it stored, and Ray would be slow to say so."""

        def repeat_its_groups(_: object = None) -> None:
            self._buffer.repeat(lambda group: group.replica == replica.name)
            self._changes.notify()

        if replica.is_lost:
            repeat_its_groups()
        elif replica.name not in self._watched:
            self._watched.add(replica.name)
            replica.failure.add_done_callback(repeat_its_groups)

    def _is_usable(self, group: Group) -> bool:
        """False if too many rewards failed or, with dynamic sampling, if all are equal. Staleness is never why."""
        rewards = [sample.reward for sample in rewarded(group.responses)]
        if len(rewards) < min(2, len(group.responses)):  # `reward.max_failure_share` bounds how often
            return False
        if not self.method.dynamic_sampling:
            return True
        self._latest.append(rewards[0] if len(set(rewards)) == 1 else None)
        return self._latest[-1] is None
