"""From stored responses to the reported figures: mean score, pass@k, majority vote, the gain, and results by label."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import fmean

from reprise.artifacts.data.sets.labels import label_counts
from reprise.artifacts.formats.outputs import Confusion, FinishedGain, LabelScore, Measures, SetScore
from reprise.artifacts.formats.problems import Metric, Problem, mean_scores, metric_of, read_problems
from reprise.engines.evaluation.statistics import Interval, mean_interval, paired_gain, pass_at
from reprise.engines.rewards.builtin.label import label_key

_MOST_CONFUSIONS = 100


def score_set(name: str, conditions: str, file: Path, baseline: Path | None, labels: Collection[str] = ()) -> SetScore:
    """`labels` are the reward's, since a response may name one that no row of the set has."""
    after, before = read_problems(file), read_problems(baseline) if baseline else []
    metric = metric_of(before, after)
    facts = {"name": name, "rows": len(after), "samples": min(map(len, after)), "answers": file.name, "metric": metric}
    score = SetScore.model_validate({**dict(measure(after, metric)), **facts, "conditions": conditions})
    if metric == "accuracy" and (by_label := _label_scores(after, before)):
        score = score.model_copy(update={"labels": by_label, "confusions": _confusions(after, labels)})
    if baseline is None:
        return score
    starting = measure(before, metric)
    compared = {"starting_model": starting, "baseline": starting.accuracy, **gain_interval(before, after)._asdict()}
    return score.model_copy(update=compared | {"both_finished": finished_gain(before, after)})


def measure(problems: Sequence[Problem], metric: Metric = "accuracy") -> Measures:
    responses, samples = [response for problem in problems for response in problem], min(map(len, problems))
    graded = [scores for problem in problems if (scores := [each.score for each in problem if each.score is not None])]
    means, count = list(map(fmean, graded)), sum(map(len, graded))
    # Responses that are right or wrong vary at least like tosses of a coin. Partial scores can vary far less.
    interval = mean_interval(means, count if metric == "accuracy" else math.inf)
    ks = sorted({samples, *(2**power for power in range(1, samples.bit_length()))} - {1})
    if metric != "accuracy":  # pass@k counts right responses
        ks = []
    has_votes = samples > 1 and any(response.final_answer is not None for response in responses)
    return Measures(
        accuracy=fmean(means),
        accuracy_low=interval.low,
        accuracy_high=interval.high,
        pass_at={str(k): fmean(pass_at(min(k, len(each)), each.count(1), len(each)) for each in graded) for k in ks},
        majority=fmean(vote for each in problems if (vote := _majority_vote(each)) is not None) if has_votes else None,
        cut_off=fmean(response.cut_off for response in responses),
        failed=sum(response.score is None or response.agent_failed for response in responses),
    )


def gain_interval(before: Sequence[Problem], after: Sequence[Problem]) -> Interval:
    """It holds whichever way the responses without a reward would have been graded."""
    return Interval(paired_gain(*worst_case(before, after)).low, -paired_gain(*worst_case(after, before)).low)


def worst_case(before: Sequence[Problem], after: Sequence[Problem]) -> tuple[list[float], list[float]]:
    """Both models' mean scores on each problem, such that no failure helps the second model.

    A response whose reward failed counts as 1 for the first, and as 0 for the second. Where the first one's agent
    failed, an outage may be to blame, so that episode gets the second model's score: it is a tie.
    """
    new = mean_scores(after, if_failed=0)
    tied = [
        [each._replace(score=other) if each.agent_failed else each for each in problem]
        for problem, other in zip(before, new, strict=True)
    ]
    return mean_scores(tied, if_failed=1), new


def finished_gain(before: Sequence[Problem], after: Sequence[Problem]) -> FinishedGain | None:
    """The part of the gain that comes from responses which both models finished, and so not from brevity.

    None if every response is finished. Responses without a reward count against the gain.
    """
    if not any(response.is_unfinished for problem in (*before, *after) for response in problem):
        return None
    shares, old, new = [], [], []
    for sides in zip(before, after, strict=True):
        theirs, ours = ([each for each in problem if not each.is_unfinished] for problem in sides)
        shares.append(share := min(len(theirs) / len(sides[0]), len(ours) / len(sides[1])))
        (their_mean,), (our_mean,) = worst_case([theirs], [ours]) if share else ([0.0], [0.0])
        old.append(share * their_mean)
        new.append(share * our_mean)
    return FinishedGain(share=fmean(shares), gain=fmean(new) - fmean(old), **paired_gain(old, new)._asdict())


def _majority_vote(problem: Problem) -> float | None:
    """The score of the most frequent final answer. A tie gets what a random choice among the tied would."""
    votes: dict[str | None, list[float]] = defaultdict(list)
    for response in problem:
        if response.score is not None:
            votes[response.final_answer].append(response.score)
    if not votes:
        return None
    votes.pop(None, None)
    most = max(map(len, votes.values()), default=0)
    return fmean([fmean(scores) for scores in votes.values() if len(scores) == most] or [0])


def _label_scores(after: Sequence[Problem], before: Sequence[Problem]) -> tuple[LabelScore, ...]:
    """The worst first. Empty if the right answers are not labels. A label with no graded response is left out."""
    rows, new, old = label_counts([problem[0].gold for problem in after]), _label_means(after), _label_means(before)
    scores = [
        LabelScore(label=label, rows=count, accuracy=new[label], baseline=old.get(label))
        for label, count in rows.items()
        if label in new
    ]
    return tuple(sorted(scores, key=lambda each: (each.accuracy, -each.rows)))


def _confusions(problems: Sequence[Problem], other_labels: Collection[str]) -> tuple[Confusion, ...]:
    """Which labels are taken for which, the commonest first."""
    responses = [response for problem in problems for response in problem if response.score is not None]
    labels = {label_key(label): label for label in [*other_labels, *(response.gold for response in responses)]}
    # A reward has its own normal form, such as `B` for `(B)`.
    labels |= {label_key(each.final_answer): each.gold for each in responses if each.score == 1 and each.final_answer}
    counts = Counter(
        (each.gold, labels.get(label_key(each.final_answer or ""))) for each in responses if each.score != 1
    )
    return tuple(
        Confusion(label=label, taken_for=taken_for, responses=count)
        for (label, taken_for), count in counts.most_common(_MOST_CONFUSIONS)
        if label != taken_for  # wrong for another reason, such as its spelling under `exact`
    )


def _label_means(problems: Sequence[Problem]) -> dict[str, float]:
    means = defaultdict(list)
    for problem in problems:
        if scores := [response.score for response in problem if response.score is not None]:
            means[problem[0].gold].append(fmean(scores))
    return {label: fmean(each) for label, each in means.items()}
