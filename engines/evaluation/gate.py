"""Whether a model is better than the starting model, and than the champion."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from reprise.artifacts.documents import DamagedError, read_table
from reprise.artifacts.outputs import SetScore
from reprise.artifacts.rollouts import is_right
from reprise.engines.evaluation.statistics import Interval, paired_gain
from reprise.engines.rewards import RewardFunction, grade


class Finding(NamedTuple):
    passed: bool
    text: str


def against_baseline(scores: Sequence[SetScore], min_gain: float) -> list[Finding]:
    return [_judge(score.name, "the starting model", Interval(score.low, score.high), min_gain) for score in scores]


def against_champion(
    scores: Sequence[SetScore],
    folder: Path,
    rival: str,
    rivals_samples: Mapping[str, Path],
    reward: RewardFunction | None,
    min_gain: float,
) -> list[Finding]:
    """Pairs the answers in `folder` with those that the champion gave under the same conditions.

    A built-in reward grades both again, since the champion's rewards may be from an earlier release. Without one the
    stored rewards count: a user's code is part of the conditions, and runs only where the engines do.
    """

    def graded(samples: Path) -> list[float]:
        table = read_table(samples)
        if not reward:
            return [is_right(each) for each in table["reward"].to_pylist()]
        return [grade(reward, **row) for row in table.select(["prompt", "response", "answer"]).to_pylist()]

    findings = []
    for score in scores:
        try:
            before = graded(rivals_samples[score.conditions])
        except (KeyError, DamagedError):
            findings.append(
                Finding(
                    False,
                    f"On {score.name}, {rival} has no answers to the same prompts under the same settings. "
                    "If this is another task, give it its own `promote.name`.",
                )
            )
        else:
            after = graded(folder / score.samples)
            findings.append(_judge(score.name, rival, paired_gain(before, after), min_gain))
    return findings


def _judge(set_name: str, rival: str, gain: Interval, min_gain: float) -> Finding:
    passed = gain.low > min_gain
    return Finding(
        passed,
        f"On {set_name}, the gain over {rival} is {gain.low:+.1%} to {gain.high:+.1%}: "
        f"{'' if passed else 'not '}clearly above {min_gain * 100:g}%.",
    )
