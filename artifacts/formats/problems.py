"""Reads an evaluation's stored responses, grouped by problem. Rows that repeat a prompt are one problem."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from reprise.artifacts.files.documents import read_table

Metric = Literal["accuracy", "score", "f1"]
"""Only stored evaluations have `f1`, which is a mean score."""
_F1_PART = "measure/f1"
"""Where those evaluations have a response's `credit`, in its `reward_parts`."""
AGENT = "The agent"
"""How the error of an episode begins if its agent failed, and not its reward."""
EPISODE_COLUMNS = "episode_columns"
"""In the table of an evaluation by episodes: each row's other columns, as JSON."""
_OF_A_PROBLEM = ("group", "prompt", "images", "answer", "task", EPISODE_COLUMNS)
_READ = (*_OF_A_PROBLEM, "reward", "error", "right", "credit", "reward_parts", "final_answer", "cut_off")


class ScoredResponse(NamedTuple):
    score: float | None
    """From 0 (wrong) to 1 (right). None if the reward failed, so that the score is unknown."""
    final_answer: str | None = None
    cut_off: bool = False
    gold: str = ""
    agent_failed: bool = False
    """The agent crashed or hung. The task was not done, so the score is 0."""
    place: int = 0
    """Its row in the stored table."""

    @property
    def is_unfinished(self) -> bool:
        """Cut off before it stated a final answer. The score plays no part, or the finished ones would be biased."""
        return self.cut_off and self.final_answer is None


Problem = Sequence[ScoredResponse]
"""All the responses to one prompt."""


def score_of(right: float, credit: float | None) -> float:
    """What evaluation averages. It depends on this response alone, so every model is measured alike."""
    return float(right) if credit is None else min(1.0, max(0.0, credit))


def metric_of(*models: Sequence[Problem]) -> Metric:
    """The name of the mean of these models' scores. A mean of only 0s and 1s is an accuracy."""
    scores = {response.score for problems in models for problem in problems for response in problem}
    return "accuracy" if scores <= {0, 1, None} else "score"


def problem_of(prompt: str, images: Iterable[str], gold: str, episode_columns: str = "") -> Hashable:
    """Equal for rows that repeat one problem. An image's file is named by its content.

    Copies of a row may differ in an id, so other columns count only where they are all that sets an episode its task.
    """
    return " ".join(prompt.split()), tuple(Path(image).name for image in images), gold, "" if gold else episode_columns


def read_problems(path: Path) -> list[Problem]:
    return list(problems_by_key(path).values())


def problems_by_key(path: Path) -> dict[Hashable, Problem]:
    """The key is that of `problem_of`, or a number for a task of lm-evaluation-harness."""
    table = read_table(path)
    problems: dict[Hashable, list[ScoredResponse]] = {}
    for place, row in enumerate(table.select([name for name in _READ if name in table.column_names]).to_pylist()):
        # The rows of a task of lm-evaluation-harness can differ in their choices alone.
        key = row["group"]
        if "prompt" in row and "task" not in row:
            key = problem_of(row["prompt"], row.get("images") or (), row["answer"], row.get(EPISODE_COLUMNS, ""))
        problems.setdefault(key, []).append(scored_response(row, place))
    return dict(problems)


def mean_scores(problems: Sequence[Problem], *, if_failed: float) -> list[float]:
    """Of each problem. A response whose reward failed counts as `if_failed`."""
    return [fmean(if_failed if each.score is None else each.score for each in problem) for problem in problems]


def scored_response(row: Mapping[str, Any], place: int = 0) -> ScoredResponse:
    """`row` has the fields of a `Sample`."""
    agent_failed = (row.get("error") or "").startswith(AGENT)
    score = 0.0 if agent_failed else None
    if row["reward"] is not None:
        credit = row.get("credit", dict(row.get("reward_parts") or ()).get(_F1_PART))
        # A task of lm-evaluation-harness has only its metric, which may give partial credit.
        score = score_of(row.get("right", row["reward"]), credit)
    return ScoredResponse(score, row["final_answer"], row["cut_off"], row.get("answer") or "", agent_failed, place)
