"""Seeded runs for the rule of collapse. Usage: python -m tests.engines.orchestrator.reward_curves RUNS"""

import math
import random
import sys
from statistics import median

from reprise.artifacts.formats.checkpoints import GroupReward, Health
from reprise.artifacts.recipe.schema import Alarms
from reprise.engines.orchestrator.alerts import Trend

FALL = 100
HEALTHY = {
    "flat at 5%": lambda step: 0.05,
    "flat at 20%": lambda step: 0.2,
    "flat at 50%": lambda step: 0.5,
    "solved": lambda step: 0.99,
    "learning": lambda step: 1 - 0.9 * math.exp(-step / 40),
    "a passing dip from 80% to 60%": lambda step: 0.6 if FALL < step <= FALL + 20 else 0.8,
}
COLLAPSING = {
    "80% to 0 at once": lambda step: 0.8 * (step <= FALL),
    "20% to 0 at once": lambda step: 0.2 * (step <= FALL),
    "80% to 25% at once": lambda step: 0.8 if step <= FALL else 0.25,
    "80% to 0 over 100 steps": lambda step: 0.8 * min(1, max(0, 2 - step / FALL)),
}


def groups_of(source, step, accuracy, prompts=8, samples=8, wrong=0.0, right=1.0):
    """Most prompts are either easy or hard, which is what makes a batch's reward noisy."""
    for index in range((step - 1) * prompts, step * prompts):
        own = source.betavariate(accuracy, 1 - accuracy) if 0 < accuracy < 1 else accuracy
        share = sum(source.random() < own for _ in range(samples)) / samples
        mean = wrong + share * (right - wrong)
        yield GroupReward(index, mean, right if share == 1 else wrong, share, share in (0, 1), step - 1)


def stop_of(curve, seed, steps=300, **kind):
    """The step at which the run is stopped, if it is, and its last good step."""
    source, trend = random.Random(seed), Trend(Health(), Alarms().collapse_share)
    for step in range(1, steps + 1):
        if trend.note_rewards(groups_of(source, step, curve(step), **kind)):
            return step, trend.health.good_step
    return None, trend.health.good_step


if __name__ == "__main__":
    for name, curve in (HEALTHY | COLLAPSING).items():
        ends = [stop_of(curve, seed) for seed in range(int(sys.argv[1]))]
        stops, good = [step - FALL for step, _ in ends if step], [step for _, step in ends]
        late = f", {median(stops)} steps after the fall began (at most {max(stops)})" if stops else ""
        print(
            f"{name}: {len(stops)} stopped{late}; last good step {min(good)}, {median(good)}, {max(good)}", flush=True
        )
