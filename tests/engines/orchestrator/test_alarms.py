import asyncio

import pytest

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.schema import Alarms
from reprise.engines.orchestrator.alerts import AlertMonitor, CollapseError
from reprise.engines.rollout.groups import Summary
from reprise.engines.system.concurrency import Background


@pytest.fixture
def events(tmp_path):
    return EventLog(tmp_path / "events.jsonl")


def raised(events):
    return [(event.values["name"], event.step) for event in events.read_new()]


def test_a_warning_comes_once_each_time_that_its_limit_is_crossed(events):
    alerts = AlertMonitor(Alarms(), events, None)
    for step, (gap, entropy) in enumerate([(0.5, 1), (0.6, 1), (0.7, 0.009), (0.1, 0), (0.6, 0)], 1):
        alerts.check_gap(step, {"logprob_gap": gap, "max_staleness": 1}, updates_per_step=1)
        alerts.check_entropy(step, {"entropy": entropy}, learns_from_rewards=True)
    assert raised(events) == [("gap", 2), ("low_entropy", 3), ("gap", 5)]


def test_a_gap_under_the_same_weights_stops_the_run(events):
    alerts, metrics = AlertMonitor(Alarms(), events, None), {"logprob_gap": 0.6, "max_staleness": 0}
    alerts.check_gap(1, metrics, updates_per_step=2)
    with pytest.raises(EngineError, match="Alarm `gap` at step 2"):
        alerts.check_gap(2, metrics, updates_per_step=1)


def table(step, groups):
    return [
        Summary.of(
            Sample((step - 1) * 8 + index, 0, "", "", "", reward, False, [], [], [], [step - 1], right=reward == 1)
        )
        for index, rewards in enumerate(groups)
        for reward in rewards
    ]


def train(alerts, groups_at, learns_from_rewards=True):
    for step in range(1, 61):
        alerts.check_rewards(step, table(step, groups_at(step)), pending=[])
        alerts.check_entropy(step, {"entropy": float(step <= 20)}, learns_from_rewards)


def sharpening_to(right_prompts):
    """One response in four is right, and after step 20 all responses to a prompt are alike."""
    return lambda step: [[1, 0, 0, 0, None] if step <= 20 else [int(row < right_prompts)] * 4 for row in range(8)]


def test_a_low_entropy_stops_only_a_run_that_has_gained_nothing_and_has_no_gradient_left(events):
    for right_prompts in (8, 3):
        train(AlertMonitor(Alarms(), events, None), sharpening_to(right_prompts))
    train(AlertMonitor(Alarms(), events, None), sharpening_to(2), learns_from_rewards=False)
    assert raised(events) == [("low_entropy", 21)] * 3
    with pytest.raises(CollapseError, match="Alarm `entropy_collapse` at step 36") as stopped:
        train(AlertMonitor(Alarms(), events, None), sharpening_to(2))
    assert stopped.value.good_step == 19


def test_a_collapse_is_seen_when_dynamic_sampling_can_fill_no_step(events):
    alerts = AlertMonitor(Alarms(), events, None)
    train(alerts, sharpening_to(8))
    alerts.check_filtered(61, table(61, [[1, 1]] * 200))
    with pytest.raises(CollapseError, match="Alarm `reward_collapse` at step 62"):
        alerts.check_filtered(62, table(99, [[0, 0]] * 200))


def test_a_stall_is_told_of_a_step_that_waits_and_of_no_step_that_has_ended(events):
    async def steps():
        alerts = AlertMonitor(Alarms(stall_seconds=0.05), events, Background())
        with alerts.timing(1):
            pass
        await asyncio.sleep(0.1)
        with alerts.timing(2):
            while not (found := raised(events)):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        return found

    assert asyncio.run(steps()) == [("stall", 2)]
