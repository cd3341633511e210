import asyncio

import pytest

from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import EventLog
from reprise.artifacts.recipe.schema import Alarms
from reprise.engines.concurrency import Background
from reprise.engines.rl.alarms import Watch

CALM = {"logprob_gap": 0.1, "entropy": 1.0, "reward_with_filtered": 0.5}


@pytest.fixture
def events(tmp_path):
    return EventLog(tmp_path / "events.jsonl")


@pytest.mark.parametrize(
    ("metric", "values", "raised"),
    [
        ("logprob_gap", [0.5, 0.6, 0.7, 0.1, 0.6], [("gap", 2), ("gap", 5)]),
        ("entropy", [1, 0.009, 0.0], [("entropy_collapse", 2)]),
        ("reward_with_filtered", [0.9, 0.1, 0.5, 0.9, 0.9, 0.4, 0.4, 0.3], [("reward_collapse", 7)]),
        ("reward_with_filtered", [-5, -5, -4, -3], []),
    ],
)
def test_an_alarm_is_raised_once_each_time_that_its_limit_is_crossed(events, metric, values, raised):
    watch = Watch(Alarms(reward_window=2), events, None)
    for step, value in enumerate(values, 1):
        watch.check(step, CALM | {metric: value})
    assert [(event.values["name"], event.step) for event in events.read_new()] == raised


def test_only_the_named_alarms_stop_and_the_others_are_not_lost(events):
    watch = Watch(Alarms(stop=("gap",)), events, None)
    with pytest.raises(EngineError, match="Alarm `gap` at step 3"):
        watch.check(3, CALM | {"entropy": 0, "logprob_gap": 9})
    assert {event.values["name"] for event in events.read_new()} == {"gap", "entropy_collapse"}


def test_a_stall_stops_a_step_that_waits_and_no_step_that_has_ended(events):
    async def steps():
        background = Background()
        watch = Watch(Alarms(stall_seconds=0.05, stop=("stall",)), events, background)

        async def main():
            with watch.timing(1):
                pass
            await asyncio.sleep(0.1)
            with watch.timing(2):
                await asyncio.sleep(600)

        await background.run(main())

    with pytest.raises(EngineError, match="Alarm `stall` at step 2"):
        asyncio.run(steps())
