"""The promotion gate: whether a model beats its rivals (the starting model and the champion) on each set.

An ordinary set must show a gain with 95% confidence. A guard set must only not drop by more than is allowed.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats.outputs import SetScore
from reprise.artifacts.formats.problems import Problem, metric_of, read_problems
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.evaluation.measures import finished_gain, gain_interval, worst_case
from reprise.engines.evaluation.score_range import stored_out_of_range
from reprise.engines.evaluation.statistics import fewest_problems, problems_needed

# Up to this score, a model may owe its score to luck.
_FLOOR = 0.05
_MOST_CUT_OFF = 0.5
_ROUNDING = 1e-7  # scores are stored in float32


class Finding(NamedTuple):
    passed: bool
    text: str


class Bounds(NamedTuple):
    """What the recipe asks of a model that is to be promoted."""

    min_gain: float
    wanted_gain: float
    max_drops: Mapping[str, float] = {}
    """Of the guard sets, by name."""
    brevity_counts: bool = False

    @classmethod
    def of(cls, recipe: Recipe) -> "Bounds":
        promote = recipe.promote
        return cls(promote.min_gain, promote.gain_to_show, recipe.eval.max_drops, promote.brevity_counts)

    def allowed_drop(self, name: str) -> float:
        """Below 0 for a set that must gain. At 1, the set is only reported."""
        return self.max_drops.get(name, -self.min_gain)


def against(
    rival: str,
    rivals_responses: Mapping[str, Path],
    scores: Sequence[SetScore],
    folder: Path,
    bounds: Bounds,
    if_unscored: str = "Retry the run with `--from evaluate`.",
) -> list[Finding]:
    """Pairs the responses in `folder` with those that the rival gave under the same conditions."""
    findings = []
    for score in scores:
        try:
            before = read_problems(rivals_responses[score.conditions])
        except (KeyError, DamagedError):
            text = (
                f"On {score.name}, {rival} has no responses to the same prompts under the same settings. {if_unscored}"
            )
            findings.append(Finding(False, text))
            continue
        reason = stored_out_of_range(rivals_responses[score.conditions], folder / score.answers)
        if reason and bounds.allowed_drop(score.name) < 1:
            findings.append(Finding(False, f"On {score.name}, nothing was measured: {reason}"))
        else:
            findings.append(judge(score.name, rival, before, read_problems(folder / score.answers), bounds))
    return findings


def judge(name: str, rival: str, before: Sequence[Problem], after: Sequence[Problem], bounds: Bounds) -> Finding:
    """A response without a reward, on either side, never helps the candidate."""
    comparison = _Comparison(name, rival, before, after, bounds)
    if reason := comparison.unmeasured():
        return Finding(False, f"On {name}, nothing was measured: {reason}")
    whole = comparison.on_the_whole()
    if whole.passed and (finished := comparison.where_both_finished()):
        return Finding(finished.passed, f"{whole.text} {finished.text}")
    return whole


class _Comparison:
    def __init__(
        self, name: str, rival: str, before: Sequence[Problem], after: Sequence[Problem], bounds: Bounds
    ) -> None:
        self._name, self._rival, self._before, self._after, self._bounds = name, rival, before, after, bounds
        self._old, self._new = worst_case(before, after)
        self._tied = fmean(fmean(response.agent_failed for response in problem) for problem in before)
        self._is_guard = name in bounds.max_drops
        self._allowed_drop = bounds.allowed_drop(name)

    def unmeasured(self) -> str | None:
        """For a set that passes without a gain: the reason why no drop could have shown, if there is one."""
        if not 0 <= self._allowed_drop < 1 or not (self._is_guard or self._allowed_drop):
            return None
        cut_off = _unfinished_share(self._before)
        if cut_off > _MOST_CUT_OFF and not self._bounds.brevity_counts:
            return f"{cut_off:.0%} of the responses of {self._rival} are cut off. Raise `max_new_tokens` in `eval`."
        if (best := max(fmean(self._old), fmean(self._new))) <= min(self._allowed_drop, _FLOOR):
            return (
                f"neither the model nor {self._rival} scores above {best:.1%}, so no drop could show. "
                "Check the set's reward or metric, or use a set that they can solve."
            )
        return None

    def on_the_whole(self) -> Finding:
        name, rival, bounds, gain = self._name, self._rival, self._bounds, gain_interval(self._before, self._after)
        change, low = map(self._undiluted, (fmean(self._new) - fmean(self._old), gain.low))
        interval = f"{low:+.1%} to {gain.high:+.1%}"
        in_what = "" if metric_of(self._before, self._after) == "accuracy" else " in mean score"
        passed, outcome = self._outcome(change, low)
        if self._is_guard:
            text = f"On the guard set {name}, the change{in_what} from {rival} is {change:+.1%} ({interval})"
            return Finding(passed, f"{text}: {outcome}.{self._failures()}")
        text = f"On {name}, the gain{in_what} over {rival} is {interval}: {outcome}.{self._failures()}"
        if not passed and bounds.min_gain < (wanted := max(change, bounds.wanted_gain)) <= gain.high:
            rows, needed = len(self._after), problems_needed(self._old, self._new, wanted, bounds.min_gain)
            if needed > rows:
                text += f" Its {rows} rows are too few to show a gain of {wanted:.1%}, which takes about {needed}."
        return Finding(passed, text)

    def _undiluted(self, change: float) -> float:
        """Ties must not hide a part of a drop, so a drop is taken as a share of the other episodes."""
        return change / (1 - self._tied) if change < 0 and self._tied < 1 else change

    def _failures(self) -> str:
        unknown = sum(response.score is None for problem in (*self._before, *self._after) for response in problem)
        text = f" That takes the worst case for {unknown} responses without a reward." if unknown else ""
        theirs, ours = (sum(each.agent_failed for row in side for each in row) for side in (self._before, self._after))
        if ours:
            text += f" The agent failed in {ours} episodes with the new model, which score 0."
        if theirs:
            text += f" The agent failed in {theirs} episodes with {self._rival}, which count as ties."
        return text

    def where_both_finished(self) -> Finding | None:
        """None if the rival has lost nothing to the limit on length."""
        if not (cut_off := _unfinished_share(self._before)) or not (part := finished_gain(self._before, self._after)):
            return None
        text = f"Of the responses of {self._rival}, {cut_off:.1%} were cut off."
        if part.share:
            gain, low = map(self._undiluted, (part.gain, part.low))
            passed, outcome = self._outcome(gain, low)
            text += (
                f" The {part.share:.0%} of the set where both finished accounts for {gain:+.1%} "
                f"({low:+.1%} to {part.high:+.1%}): {outcome}."
            )
        else:
            passed, text = self._allowed_drop >= 1, f"{text} There is no row that both finished."
        if self._bounds.brevity_counts:
            return Finding(True, f"{text} The whole gain counts, since `promote.brevity_counts` is set.")
        advice = (
            " The gain may come from length alone. Raise `eval.max_new_tokens`, or set `promote.brevity_counts=true` "
            "if shorter responses are what you want."
        )
        return Finding(passed, text if passed else text + advice)

    def _outcome(self, change: float, low: float) -> tuple[bool, str]:
        if self._is_guard:
            # By the measured change: on a set of any usual size, the interval would refuse a model that is as good.
            passed = -change <= self._allowed_drop + _ROUNDING
            return passed, f"{'within' if passed else 'more than'} the allowed drop of {self._allowed_drop * 100:g}%"
        passed = low > self._bounds.min_gain
        return passed, f"{'' if passed else 'not '}clearly above {self._bounds.min_gain * 100:g}%"


def _unfinished_share(problems: Sequence[Problem]) -> float:
    return fmean(fmean(response.is_unfinished for response in problem) for problem in problems)


def too_small(name: str, rows: int, bounds: Bounds) -> str | None:
    """A warning for the check stage, if a set with one response to each row is too small to show the wanted gain."""
    if name in bounds.max_drops or bounds.wanted_gain <= max(0, bounds.min_gain):
        return None
    if rows >= (fewest := fewest_problems(bounds.wanted_gain, bounds.min_gain)):
        return None
    return (
        f"{name}: {rows} rows are too few to show a gain of {bounds.wanted_gain * 100:g}% (`promote.wanted_gain`), "
        f"even if no response gets worse. That takes at least {fewest} rows, or several `samples`."
    )
