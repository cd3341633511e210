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
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.rollout.buffer import Buffer
from reprise.engines.rollout.producer import NothingToLearnError, Producer
from reprise.engines.rollout.reward_signal import NoSignalError
from reprise.engines.system.concurrency import Background


def first_batch(rewards, algorithm="dapo", seconds_a_group=0, no_signal_steps=1000):
    rewards, rollout = iter(rewards), Rollout(prompts=2, samples=3)
    job = SimpleNamespace(
        seed=0, parts=(), algorithm=Algorithm(name=algorithm), rollout=rollout, pool=Pool(timeout_seconds=1)
    )
    job.alarms = Alarms(no_signal_steps=no_signal_steps)

    async def group(session, prompt_index, prompt, seed, for_training):
        own = next(rewards)
        await asyncio.sleep(seconds_a_group)
        return [Sample(prompt_index, 0, "", "", "", reward, False, [1], [2], [0.0], [0]) for reward in own]

    async def main():
        sampler, background = SimpleNamespace(open_session=lambda: asyncio.sleep(0), group=group), Background()
        producer = Producer(job, ["prompt"], sampler, lambda _: None, None, Buffer(DataPosition(), range(1, 9), 2, 0))
        background.start(producer.run(background))
        return await background.run(producer.next_batch())

    batch = asyncio.run(main())
    return [[group.responses[0].group for group in groups] for groups in (batch.groups, batch.filtered)]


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
