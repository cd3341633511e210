"""Which groups the producer keeps, over scripted rewards."""

import asyncio
from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.checkpoints import DataPosition
from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.schema import Alarms
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.artifacts.recipe.sections.train import Train
from reprise.engines.inference.router import Replica, Router
from reprise.engines.rollout.buffer import Buffer
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.groups import summarise
from reprise.engines.rollout.producer import NothingToLearnError, Producer
from reprise.engines.rollout.prompt_order import PromptOrder
from reprise.engines.rollout.reward_signal import NoSignalError
from reprise.engines.rollout.worker import Report
from reprise.engines.system.concurrency import Background


def job_of(algorithm, no_signal_steps=1000):
    return SimpleNamespace(
        seed=0,
        prompts=None,
        model=SimpleNamespace(stop_ids=()),
        algorithm=Algorithm(name=algorithm),
        rollout=Rollout(prompts=2, samples=3),
        reward=Reward(),
        train=Train(),
        pool=Pool(timeout_seconds=1),
        alarms=Alarms(no_signal_steps=no_signal_steps),
    )


def producer_of(job, rewards_on_each_replica, seconds_a_group=0):
    def add_replica(name, rewards):
        async def sample(request, *_):
            own = next(rewards)
            await asyncio.sleep(seconds_a_group)
            samples = [Sample(request.group, 0, "", "", "", reward, False, [1], [2], [0.0], [0]) for reward in own]
            return Report(*summarise(samples), {}, []), None

        router.open.append(Replica(name, 1, SimpleNamespace(sample=sample), router.note_change))

    router = Router(concurrency=64)
    for name, rewards in rewards_on_each_replica.items():
        add_replica(name, iter(rewards))
    buffer = Buffer(DataPosition(), range(1, 9), 2, 0)
    return router, Producer(job, PromptOrder(1, seed=0), Dispatcher(router, job, None), None, buffer)


def numbers_in(batch):
    return [[group.responses[0].group for group in groups] for groups in (batch.groups, batch.filtered)]


def first_batch(rewards, algorithm="dapo", seconds_a_group=0, no_signal_steps=1000):
    async def main():
        _, producer = producer_of(job_of(algorithm, no_signal_steps), {"only": rewards}, seconds_a_group)
        (background := Background()).start(producer.run(background))
        return await background.run(producer.next_batch())

    return numbers_in(asyncio.run(main()))


def test_the_waiting_groups_of_a_lost_replica_are_generated_again_and_no_prompt_is_lost():
    async def main():
        mixed = repeat((0, 0, 1))
        router, producer = producer_of(job_of("dapo"), {"lost": chain([(0, 0, 0)], mixed), "other": mixed})
        (background := Background()).start(producer.run(background))
        await asyncio.sleep(0.05)
        assert [group.replica for group in producer.filtered] == ["lost"]
        router.open[0].fail(EngineError("gone"))
        await asyncio.sleep(0.05)
        return await background.run(producer.next_batch())

    batch = asyncio.run(main())
    assert {group.replica for group in batch.groups} == {"other"}
    assert (numbers_in(batch), batch.pending) == ([[0, 1], []], [2])


@pytest.mark.parametrize(("algorithm", "expected"), [("dapo", [[3, 4], [0, 1, 2]]), ("grpo", [[0, 2], [1]])])
def test_a_failed_reward_is_no_difference_and_equal_groups_go_only_under_dynamic_sampling(algorithm, expected):
    rewards = [(1, 1, 1), (1, None, None), (1, None, 1), (0, None, 1), (0, 0, 0.5)]
    assert first_batch(chain(rewards, repeat((0, 0, 1))), algorithm) == expected


def test_dynamic_sampling_does_not_go_on_filtering_a_run_without_a_signal():
    with pytest.raises(NoSignalError, match="each of 10 groups"):
        first_batch(repeat((0, 0, 0)), no_signal_steps=5)


def test_a_slow_run_that_filters_everything_is_told_why_and_not_just_that_it_is_slow():
    with pytest.raises(NothingToLearnError, match=r"groups were filtered\. Where all were equal, they averaged 0\.00"):
        first_batch(repeat((0, 0, 0)), seconds_a_group=0.05)
    with pytest.raises(EngineError, match="If it needs that"):
        first_batch(repeat((0, 0, 1)), seconds_a_group=60)
