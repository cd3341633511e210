"""Whether a model is better than the starting model, and than the champion."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from reprise.artifacts.documents import DamagedError, read_table
from reprise.artifacts.outputs import SetScore
from reprise.engines.evaluation.statistics import Interval, paired_gain


class Finding(NamedTuple):
    passed: bool
    text: str


def against_baseline(scores: Sequence[SetScore], min_gain: float) -> list[Finding]:
    return [_judge(score.name, "the starting model", Interval(score.low, score.high), min_gain) for score in scores]


def against_champion(
    scores: Sequence[SetScore], folder: Path, rival: str, rivals_samples: Mapping[str, Path], min_gain: float
) -> list[Finding]:
    """Pairs the answers in `folder` with those that the champion gave under the same conditions."""
    findings = []
    for score in scores:
        try:
            before = read_table(rivals_samples[score.conditions])["reward"].to_pylist()
        except (KeyError, DamagedError):
            findings.append(
                Finding(
                    False,
                    f"On {score.name}, {rival} has no answers to the same prompts under the same settings. "
                    "If this is another task, give it its own `promote.name`.",
                )
            )
        else:
            after = read_table(folder / score.samples)["reward"].to_pylist()
            findings.append(_judge(score.name, rival, paired_gain(before, after), min_gain))
    return findings


def _judge(set_name: str, rival: str, gain: Interval, min_gain: float) -> Finding:
    passed = gain.low > min_gain
    return Finding(
        passed,
        f"On {set_name}, the gain over {rival} is {gain.low:+.1%} to {gain.high:+.1%}: "
        f"{'' if passed else 'not '}clearly above {min_gain * 100:g}%.",
    )
