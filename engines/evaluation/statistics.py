"""Confidence intervals and pass@k. The unit is the problem, since responses to one problem are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance
from typing import NamedTuple

_Z_95 = NormalDist().inv_cdf(0.975)
_Z_POWER = NormalDist().inv_cdf(0.8)


class Interval(NamedTuple):
    low: float
    high: float


def pass_at(k: int, right: int, responses: int) -> float:
    """The chance that k of the responses, drawn without replacement, include a right one (Chen et al., 2021)."""
    return 1 - math.comb(responses - right, k) / math.comb(responses, k)


def mean_interval(scores: Sequence[float], responses: float) -> Interval:
    """Wilson's 95% interval, for as many independent responses as would vary as much (Korn and Graubard, 1998).

    `responses` is the most that this number may be.
    """
    return Interval(_wilson(_with_unseen(scores, 0), responses).low, _wilson(_with_unseen(scores, 1), responses).high)


def paired_gain(before: Sequence[float], after: Sequence[float]) -> Interval:
    """The 95% interval of the gain, for scores from 0 to 1: Tango's score interval (1998).

    The usual mean plus or minus two standard errors covers too seldom when few problems change, or all one way.
    """
    changes = _changes(before, after)
    return Interval(-_upper_end(_with_unseen([-each for each in changes], 1)), _upper_end(_with_unseen(changes, 1)))


def fewest_problems(gain: float, bound: float) -> int:
    """With fewer, one response to each cannot show that `gain` is above `bound`, even if no response gets worse."""
    return math.ceil(_Z_95**2 * _variance(max(0, gain), max(0, -gain), 1, bound) / (gain - bound) ** 2)


def problems_needed(before: Sequence[float], after: Sequence[float], gain: float, bound: float) -> int:
    """How many it takes to show, with a power of 80%, that `gain` is above `bound`, if models disagree like these."""
    changes, distance, z = _changes(before, after), gain - bound, _Z_95 + _Z_POWER
    variance = max(fmean(change**2 for change in changes), abs(gain) * _typical_size(changes))
    unseen = len(_with_unseen(changes, 1)) - len(changes)
    # The larger root of (n * distance - unseen)² = z² * (n * variance + unseen).
    half = distance * unseen + z**2 * variance / 2
    return math.ceil((half + math.sqrt(half**2 + distance**2 * unseen * (z**2 - 1))) / distance**2)


def _with_unseen(values: Sequence[float], extreme: float) -> Sequence[float]:
    """Small values do not rule out a rare large one that the set has missed, so each end allows for one."""
    return [*values, extreme] if any(value % 1 for value in values) else values


def _wilson(scores: Sequence[float], responses: float) -> Interval:
    mean, variance = fmean(scores), pvariance(scores)
    size = min(responses, len(scores) * mean * (1 - mean) / variance) if variance else len(scores)
    pull = _Z_95**2 / size
    centre, reach = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return Interval(max(0.0, (centre - reach) / (1 + pull)), min(1.0, (centre + reach) / (1 + pull)))


def _upper_end(changes: Sequence[float]) -> float:
    """Partial changes count as whole ones of their typical size, which keeps their sum and their sum of squares."""
    size = _typical_size(changes)
    won, lost = (math.fsum(max(0, sign * change) for change in changes) / size for sign in (1, -1))
    return size * _highest_plausible_gain(won, lost, len(changes))


def _changes(before: Sequence[float], after: Sequence[float]) -> list[float]:
    return [new - old for old, new in zip(before, after, strict=True)]


def _typical_size(changes: Sequence[float]) -> float:
    total = math.fsum(map(abs, changes))
    return math.fsum(change**2 for change in changes) / total if total else 1.0


def _highest_plausible_gain(won: float, lost: float, problems: int) -> float:
    plausible, implausible = (won - lost) / problems, 1.0
    for _ in range(50):
        gain = (plausible + implausible) / 2
        if (problems * gain - won + lost) ** 2 <= _Z_95**2 * _variance(won, lost, problems, gain):
            plausible = gain
        else:
            implausible = gain
    return plausible


def _variance(won: float, lost: float, problems: int, gain: float) -> float:
    """Of `won - lost`, if `gain` were the true one. The likeliest share of lost problems solves a quadratic."""
    linear = (2 * problems - won + lost) * gain - won - lost
    root = math.sqrt(max(0, linear**2 + 8 * problems * lost * gain * (1 - gain)))
    share_lost = (root - linear) / (4 * problems)
    return problems * (2 * share_lost + gain * (1 - gain))
