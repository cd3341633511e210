"""What differs between two runs, and what came of it. A refused run keeps one, against the champion's run."""

from typing import Any

from reprise.artifacts.files.documents import Document
from reprise.artifacts.formats.outputs import Output

AGAINST_THE_CHAMPION = "against-champion.json"
Pair = tuple[Any, Any]
"""The first run's value, and the second's."""


class RowCounts(Output):
    added: int = 0
    removed: int = 0
    changed: int = 0
    """The prompt is the same, and its answer or its response to learn is not."""


class DataChange(RowCounts):
    name: str
    rows: tuple[int, int]
    by_source: dict[str, RowCounts] = {}
    by_label: dict[str, RowCounts] = {}


class ChangedProblem(Output):
    prompt: str
    answer: str
    scores: tuple[float, float]
    responses: tuple[str, str]


class PairedSet(Output):
    """On the problems that both runs were given."""

    name: str
    problems: int
    same_conditions: bool
    """Whether the rows, the sampling and the reward were the same. Otherwise the gain is not the model's alone."""
    scores: tuple[float, float]
    low: float
    high: float
    """With `low`, the paired 95% interval of the second run's gain."""
    won: int
    lost: int
    won_problems: tuple[ChangedProblem, ...]
    lost_problems: tuple[ChangedProblem, ...]
    lengths: tuple[float, float]
    """The mean tokens of a response."""
    cut_off: tuple[float, float]


class Differences(Document):
    runs: tuple[str, str]
    changed: list[str]
    """The recipe keys that differ."""
    settings: dict[str, Pair]
    data: list[DataChange]
    code: str
    """A unified diff of the user's functions, as each run trained with them."""
    software: dict[str, Pair]
    """Of the model's weights, the reward's identity, Reprise and the engines, those that differ."""
    eval: list[PairedSet]
    unpaired: list[str]
    """The sets of which the runs share no problem."""
    usage: dict[str, Pair]
