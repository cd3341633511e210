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
    """The 95% interval of the gain in accuracy, for scores of 0 or 1, by Agresti and Min (2005).

    It adds half a problem to each of the four outcomes, so a small set never gives an interval of no width.
    """
    pairs = list(zip(before, after, strict=True))
    won = sum(new > old for old, new in pairs) + 0.5
    lost = sum(new < old for old, new in pairs) + 0.5
    problems = len(pairs) + 2
    gain = (won - lost) / problems
    margin = _Z_95 * math.sqrt(won + lost - (won - lost) ** 2 / problems) / problems
    return Interval(max(-1.0, gain - margin), min(1.0, gain + margin))
