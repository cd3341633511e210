import random
from fractions import Fraction
from math import comb

import pytest

from reprise.artifacts.formats.checkpoints import GroupReward, Health
from reprise.engines.orchestrator.alerts import Trend, _p_value
from tests.engines.orchestrator.reward_curves import COLLAPSING, FALL, HEALTHY, groups_of, stop_of


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_goes_on(name):
    assert stop_of(HEALTHY[name], seed=0, steps=140)[0] is None


@pytest.mark.parametrize("name", COLLAPSING)
def test_a_collapse_stops_the_run_and_the_good_step_is_from_before_it(name):
    curve = COLLAPSING[name]
    stop, good = stop_of(curve, seed=0)
    assert FALL < stop <= FALL + (80 if "100 steps" in name else 15)
    assert good > FALL - 20 and curve(good + 1) >= 0.75 * curve(1)


@pytest.mark.parametrize("kind", [{"wrong": -1}, {"right": 100}, {"wrong": -9, "right": -7}, {"prompts": 2}], ids=str)
def test_neither_the_scale_of_the_reward_nor_a_small_batch_hides_it(kind):
    assert FALL < stop_of(COLLAPSING["80% to 0 at once"], seed=1, **kind)[0] <= FALL + 15


def test_a_penalty_that_grows_while_every_response_stays_right_is_no_collapse():
    trend = Trend(Health(), 0.5)
    for step in range(100):
        rewards = [-1e-4 * (200 + 4 * step + index) for index in range(8)]
        groups = [GroupReward(8 * step + index, each, each, 1, False, step) for index, each in enumerate(rewards)]
        assert trend.note_rewards(groups) is None


def test_a_collapse_in_the_first_steps_leaves_no_good_step():
    stop, good = stop_of(lambda step: 0.7 * (step <= 2), seed=0)
    assert (stop < 20, good) == (True, 0)


def test_it_is_seen_across_resumes():
    source, health, curve = random.Random(0), Health(), COLLAPSING["80% to 0 at once"]
    for step in range(1, 300):
        trend = Trend(Health.model_validate_json(health.model_dump_json()), 0.5)
        if trend.note_rewards(groups_of(source, step, curve(step))):
            break
        health = trend.health
    assert (step, trend.health.good_step) == stop_of(curve, seed=0)


def test_easy_prompts_that_finish_first_set_no_mark():
    groups = [GroupReward(index, (right := float(index % 5 == 0)), right, right, True, 0) for index in range(640)]
    by_finish = sorted(groups, key=lambda each: -each.mean)

    def stops(in_order_of_prompts):
        trend = Trend(Health(), 0.5)
        for end in range(128, 641, 128):
            still_open = [each.prompt_index for each in by_finish[end:] if in_order_of_prompts]
            yield trend.note_rewards(by_finish[end - 128 : end], min(still_open, default=640))

    assert (any(stops(True)), any(stops(False))) == (False, True)


def test_the_chance_is_the_hypergeometric_tail():
    def groups(good, bad):
        return [GroupReward(0, reward, 0, 0, True, 0) for reward in [1] * good + [0] * bad]

    tail = sum(Fraction(comb(9, n) * comb(39, 8 - n), comb(48, 8)) for n in (6, 7, 8))
    assert _p_value(groups(6, 2), groups(3, 37)) == pytest.approx(float(tail))


@pytest.mark.parametrize(("high_steps", "stop"), [(5, None), (99, 70)])
def test_sft_stops_when_its_loss_has_risen_and_stays_up(high_steps, stop):
    source, trend = random.Random(0), Trend(Health(), 0.5)
    losses = {step: source.uniform(0.2, 2) + 6 * (50 < step <= 50 + high_steps) for step in range(1, 120)}
    assert next((step for step, loss in losses.items() if trend.note_loss(step, loss)), None) == stop
    assert not stop or 40 < trend.health.good_step < 50
