"""Comparing two models that answered the same problems."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

_Z_95 = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    low: float
    high: float


def paired_gain(before: Sequence[float], after: Sequence[float]) -> Interval:
    """The 95% interval of the gain in accuracy, for scores of 0 or 1: Tango's score interval (1998).

    The usual mean plus or minus two standard errors covers too seldom when few problems change, or all one way.
    """
    pairs = list(zip(before, after, strict=True))
    won, lost = sum(new > old for old, new in pairs), sum(new < old for old, new in pairs)
    return Interval(-_highest_plausible_gain(lost, won, len(pairs)), _highest_plausible_gain(won, lost, len(pairs)))


def _highest_plausible_gain(won: int, lost: int, problems: int) -> float:
    plausible, implausible = (won - lost) / problems, 1.0
    for _ in range(50):
        gain = (plausible + implausible) / 2
        # The likeliest share of lost problems, if this were the true gain, solves a quadratic.
        linear = (2 * problems - won + lost) * gain - won - lost
        root = math.sqrt(max(0, linear**2 + 8 * problems * lost * gain * (1 - gain)))
        share_lost = (root - linear) / (4 * problems)
        variance = problems * (2 * share_lost + gain * (1 - gain))
        if (problems * gain - won + lost) ** 2 <= _Z_95**2 * variance:
            plausible = gain
        else:
            implausible = gain
    return plausible
