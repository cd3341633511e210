"""Reads an evaluation's stored responses, grouped by problem. Rows that repeat a prompt are one problem."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from reprise.artifacts.files.documents import read_table

if TYPE_CHECKING:
    from reprise.artifacts.formats.rollouts import Sample

Metric = Literal["accuracy", "f1"]
F1_PART = "measure/f1"
"""In a sample's `reward_parts`: the F1 that counts in place of `right`. No part of a sum can have this name."""
EPISODE_COLUMNS = "episode_columns"
"""In the table of an evaluation by episodes: each row's other columns, as JSON."""
_OF_A_PROBLEM = ("group", "prompt", "images", "answer", "task", EPISODE_COLUMNS)
_READ = (*_OF_A_PROBLEM, "reward", "right", "reward_parts", "final_answer", "cut_off")


class ScoredResponse(NamedTuple):
    score: float | None
    """1 is right and 0 is wrong, or it is the F1. None if the reward or the episode failed."""
    final_answer: str | None = None
    cut_off: bool = False
    gold: str = ""
    is_f1: bool = False
    place: int = 0
    """Its row in the stored table."""

    @property
    def is_unfinished(self) -> bool:
        """Cut off before it stated a final answer. The score plays no part, or the finished ones would be biased."""
        return self.cut_off and self.final_answer is None


Problem = Sequence[ScoredResponse]
"""All the responses to one prompt."""


def sample_score(sample: "Sample") -> float:
    """What the evaluation averages. It is 0 for a sample without a reward, which the evaluation leaves out."""
    return _score(sample.right, sample.reward_parts)


def sample_metric(samples: Iterable["Sample"]) -> Metric:
    return "f1" if any(F1_PART in sample.reward_parts for sample in samples) else "accuracy"


def metric_of(problems: Sequence[Problem]) -> Metric:
    return "f1" if any(each.is_f1 for problem in problems for each in problem) else "accuracy"


def problem_of(prompt: str, images: Iterable[str], gold: str, episode_columns: str = "") -> Hashable:
    """Equal for rows that repeat one problem. An image's file is named by its content.

    Copies of a row may differ in an id, so other columns count only where they are all that sets an episode its task.
    """
    return " ".join(prompt.split()), tuple(Path(image).name for image in images), gold, "" if gold else episode_columns


def read_problems(path: Path) -> list[Problem]:
    table = read_table(path)
    problems: dict[Hashable, list[ScoredResponse]] = {}
    for place, row in enumerate(table.select([name for name in _READ if name in table.column_names]).to_pylist()):
        # The rows of a task of lm-evaluation-harness can differ in their choices alone.
        key = row["group"]
        if "prompt" in row and "task" not in row:
            key = problem_of(row["prompt"], row.get("images") or (), row["answer"], row.get(EPISODE_COLUMNS, ""))
        problems.setdefault(key, []).append(_scored_response(row, place))
    return list(problems.values())


def mean_scores(problems: Sequence[Problem], *, if_failed: float) -> list[float]:
    """Of each problem. A response without a reward counts as `if_failed`."""
    return [fmean(if_failed if each.score is None else each.score for each in problem) for problem in problems]


def _scored_response(row: dict[str, Any], place: int) -> ScoredResponse:
    parts = dict(row.get("reward_parts") or ())
    # A task of lm-evaluation-harness has only its metric, which may give partial credit.
    score = None if row["reward"] is None else _score(row.get("right", row["reward"]), parts)
    return ScoredResponse(score, row["final_answer"], row["cut_off"], row.get("answer") or "", F1_PART in parts, place)


def _score(right: float, parts: Mapping[str, float]) -> float:
    return float(parts.get(F1_PART, right))
