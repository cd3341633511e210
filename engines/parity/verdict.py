"""Judges whether two sides learn alike, by two one-sided tests (TOST; Schuirmann, 1987). The unit is the seed."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from reprise.artifacts.formats.parity import Finding, Margins, ParityVerdict, SideSummary, Terms
from reprise.engines.evaluation.statistics import Interval
from reprise.engines.parity.sides import RunResult, Side, own_set_up

FEWEST_SEEDS = 3
_CONFIDENCE = 0.9  # two one-sided tests at 5% each


class BatchFigures(NamedTuple):
    """What one side's trainer computes for a batch that is the same on both sides."""

    logprobs: Sequence[float]
    grad_norm: float | None


class _Measure(NamedTuple):
    name: str
    of: Callable[[RunResult], float]
    at_the_start: Callable[[RunResult], float]
    margin: float
    least_spread: float = 0.0


def judge(
    first: Side, second: Side, batches: Sequence[BatchFigures], terms: Terms, notes: Sequence[str] = ()
) -> ParityVerdict:
    """The sides are alike only if every finding says so, which needs no correction for many tests (Berger, 1982)."""
    margins, measures = terms.margins, list(_measures(first[0], terms.margins))
    findings = [
        _logprobs(batches[0].logprobs, batches[1].logprobs, margins.logprobs),
        _grad_norm(batches[0].grad_norm, batches[1].grad_norm, margins.grad_norm),
        *(_over_seeds(measure, first, second) for measure in measures),
    ]
    alike, reasons = None, []
    unlike = [each.name for each in findings if each.alike is False]
    if min(len(first), len(second)) < FEWEST_SEEDS:
        reasons.append(f"A verdict takes {FEWEST_SEEDS} seeds a side, and these have {len(first)} and {len(second)}.")
    elif unlike:
        alike = False
    elif undecided := [each.name for each in findings if each.alike is None and each.low is not None]:
        reasons.append(f"The interval straddles the margin for {', '.join(undecided)}. More seeds would narrow it.")
    elif not any(_has_gained(measure, side) for measure in measures for side in (first, second)):
        reasons.append("No side has gained more than a margin, so one that cannot learn would pass. Train for longer.")
    elif all(each.alike for each in findings):
        alike = True
    if unlike:
        reasons.append(f"The sides differ by more than the margin in {', '.join(unlike)}.")
    if batches[0].grad_norm == batches[1].grad_norm == 0:
        reasons.append("The fixed batch has no gradient on either side, so the norms show nothing.")
    if not own_set_up(first, second):
        reasons.append("The two sides have the same set-up.")
    return ParityVerdict(
        alike=alike,
        findings=tuple(findings),
        notes=(*reasons, *notes),
        first=_summary(first, second),
        second=_summary(second, first),
        margins=margins,
        margins_precede_runs=all(terms.stored <= each.created for each in (*first, *second)),
    )


def difference_interval(first: Sequence[float], second: Sequence[float], least_spread: float = 0.0) -> Interval | None:
    """Welch's 90% interval of the second mean less the first. None for too few runs.

    A few runs can tie on a coarse measure by chance, so a side's standard deviation counts as `least_spread` at least.
    """
    from scipy.stats import ttest_ind, zscore  # type: ignore[import-untyped]  # it takes a second to import

    sides = (first, second)
    if min(map(len, sides)) < FEWEST_SEEDS:
        return None
    # SciPy's interval takes samples, so each side is given as one of its size and spread, with a mean of 0.
    centred = [max(stdev(side), least_spread) * zscore(range(len(side)), ddof=1) for side in sides]
    reach = float(ttest_ind(*centred, equal_var=False).confidence_interval(_CONFIDENCE).high)
    difference = fmean(second) - fmean(first)
    return Interval(difference - reach, difference + reach)


def is_within(interval: Interval | None, margin: float) -> bool | None:
    """None unless all of the interval is inside the margin, or all of it is outside."""
    if interval is None:
        return None
    if -margin <= interval.low and interval.high <= margin:
        return True
    return False if interval.low > margin or interval.high < -margin else None


def _measures(example: RunResult, margins: Margins) -> Iterator[_Measure]:
    yield _Measure("reward/mean", lambda run: run.mean_reward, lambda run: run.rewards[0], margins.reward)
    yield _Measure("reward/final", lambda run: run.final_reward, lambda run: run.rewards[0], margins.reward)
    for name, score in example.scores.items():
        yield _accuracy(name, margins.accuracy, one_response=1 / (score.rows * score.samples))


def _accuracy(name: str, margin: float, one_response: float) -> _Measure:
    def before(run: RunResult) -> float:
        score = run.scores[name]
        return score.accuracy if score.baseline is None else score.baseline

    return _Measure(f"accuracy/{name}", lambda run: run.scores[name].accuracy, before, margin, one_response)


def _over_seeds(measure: _Measure, first: Side, second: Side) -> Finding:
    ours, theirs = list(map(measure.of, first)), list(map(measure.of, second))
    interval = difference_interval(ours, theirs, measure.least_spread)
    return Finding(
        name=measure.name,
        first=fmean(ours),
        second=fmean(theirs),
        difference=fmean(theirs) - fmean(ours),
        margin=measure.margin,
        alike=is_within(interval, measure.margin),
        **(interval._asdict() if interval else {}),
    )


def _has_gained(measure: _Measure, side: Side) -> bool:
    before, after = list(map(measure.at_the_start, side)), list(map(measure.of, side))
    gain = difference_interval(before, after, measure.least_spread)
    return gain is not None and gain.low > measure.margin


def _logprobs(first: Sequence[float], second: Sequence[float], margin: float) -> Finding:
    gap = _finite_mean([abs(theirs - ours) for ours, theirs in zip(first, second, strict=True)])
    return Finding(
        name="logprobs",
        first=_finite_mean(first),
        second=_finite_mean(second),
        difference=gap,
        margin=margin,
        alike=gap is not None and gap <= margin,
    )


def _grad_norm(first: float | None, second: float | None, margin: float) -> Finding:
    share, alike = None, None
    if first is None or second is None:
        alike = False
    elif first or second:
        share = (second - first) / max(first, second)
        alike = abs(share) <= margin
    return Finding(name="grad_norm", first=first, second=second, difference=share, margin=margin, alike=alike)


def _finite_mean(values: Sequence[float]) -> float | None:
    return fmean(values) if all(map(math.isfinite, values)) else None


def _summary(side: Side, other: Side) -> SideSummary:
    runs, seeds = tuple(each.run for each in side), tuple(each.seed for each in side)
    return SideSummary(runs=runs, seeds=seeds, set_up=own_set_up(side, other))
