"""A set's results for each label, and which labels are taken for which."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean

from reprise.artifacts.data.labels import label_counts
from reprise.artifacts.outputs import Confusion, LabelScore
from reprise.artifacts.problems import Problem
from reprise.engines.rewards.label_reward import label_key

_MOST_CONFUSIONS = 100


def label_scores(after: Sequence[Problem], before: Sequence[Problem]) -> tuple[LabelScore, ...]:
    """The worst first. Empty if the right answers are not labels. A label with no graded answer is left out."""
    rows, new, old = label_counts([problem[0].gold for problem in after]), _means(after), _means(before)
    scores = [
        LabelScore(label=label, rows=count, accuracy=new[label], baseline=old.get(label))
        for label, count in rows.items()
        if label in new
    ]
    return tuple(sorted(scores, key=lambda each: (each.accuracy, -each.rows)))


def confusions(problems: Sequence[Problem], other_labels: Collection[str]) -> tuple[Confusion, ...]:
    answers = [answer for problem in problems for answer in problem if answer.score is not None]
    labels = {label_key(label): label for label in [*other_labels, *(answer.gold for answer in answers)]}
    # A reward has its own normal form, such as `B` for `(B)`.
    labels |= {label_key(each.final): each.gold for each in answers if each.score == 1 and each.final}
    counts = Counter((each.gold, labels.get(label_key(each.final or ""))) for each in answers if each.score != 1)
    return tuple(
        Confusion(label=label, taken_for=taken_for, responses=count)
        for (label, taken_for), count in counts.most_common(_MOST_CONFUSIONS)
        if label != taken_for  # wrong for another reason, such as its spelling under `exact`
    )


def _means(problems: Sequence[Problem]) -> dict[str, float]:
    means = defaultdict(list)
    for problem in problems:
        if scores := [answer.score for answer in problem if answer.score is not None]:
            means[problem[0].gold].append(fmean(scores))
    return {label: fmean(each) for label, each in means.items()}
