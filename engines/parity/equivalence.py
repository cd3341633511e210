"""Two one-sided tests (Schuirmann, 1987) with Welch's standard error. The unit is the run."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from scipy.special import stdtrit  # type: ignore[import-untyped]

from reprise.engines.evaluation.statistics import Interval

FEWEST_SEEDS = 3
_ONE_SIDED_LEVEL = 0.95


def difference_interval(first: Sequence[float], second: Sequence[float], least_spread: float = 0.0) -> Interval | None:
    """The 90% interval of the second mean less the first. None for too few runs.

    A few runs can tie on a coarse measure by chance, so a side's standard deviation counts as `least_spread` at least.
    """
    sides = (first, second)
    if min(map(len, sides)) < FEWEST_SEEDS:
        return None
    difference, reach = fmean(second) - fmean(first), 0.0
    parts = [max(variance(side), least_spread**2) / len(side) for side in sides]
    if total := sum(parts):
        freedom = 1 / sum((part / total) ** 2 / (len(side) - 1) for part, side in zip(parts, sides, strict=True))
        reach = float(stdtrit(freedom, _ONE_SIDED_LEVEL)) * math.sqrt(total)
    return Interval(difference - reach, difference + reach)


def is_within(interval: Interval | None, margin: float) -> bool | None:
    """None unless all of the interval is inside the margin, or all of it is outside."""
    if interval is None:
        return None
    if -margin <= interval.low and interval.high <= margin:
        return True
    return False if interval.low > margin or interval.high < -margin else None
