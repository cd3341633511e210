"""A comparison of two set-ups: its terms, which are stored before any result is read, and its verdict."""

import time
from typing import Any

from pydantic import Field

from reprise.artifacts.files.documents import Document
from reprise.artifacts.formats.outputs import Output
from reprise.artifacts.recipe.schema import StoredRecipe
from reprise.artifacts.recipe.sections.base import Section

SIDES = ("first", "second")
BATCH, LOGPROBS = "batch.parquet", "logprobs.parquet"


class Margins(Section):
    """The largest differences that still count as alike."""

    logprobs: float = Field(default=0.05, gt=0, description="Between a token's log-probabilities, on average.")
    grad_norm: float = Field(default=0.05, gt=0, lt=1, description="Between the norms, as a share of the larger.")
    reward: float = Field(default=0.05, gt=0, description="Between mean rewards, in the reward's own unit.")
    accuracy: float = Field(default=0.05, gt=0, lt=1, description="Between held-out accuracies. 0.05 is 5 points.")


class Terms(Document):
    margins: Margins
    stored: float = Field(default_factory=time.time)
    recipes: tuple[StoredRecipe, ...] = ()
    """The recipe of each side, if the comparison makes its own runs."""


class ScoredBatch(Output):
    """One trainer's results on the fixed batch. The files BATCH and LOGPROBS have the rest."""

    tokens: int
    grad_norm: float | None
    """None if it was not finite."""


class Finding(Output):
    """A figure that is not finite is None."""

    name: str
    first: float | None
    second: float | None
    difference: float | None
    low: float | None = None
    high: float | None = None
    """With `low`, the difference's 90% interval over the seeds."""
    margin: float
    alike: bool | None


class SideSummary(Output):
    runs: tuple[str, ...]
    seeds: tuple[int, ...]
    set_up: dict[str, Any]
    """Where it differs from the other side's."""


class ParityVerdict(Document):
    alike: bool | None
    """None if it is inconclusive."""
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    first: SideSummary
    second: SideSummary
    margins: Margins
    margins_precede_runs: bool

    @property
    def word(self) -> str:
        return word_for(self.alike)


def word_for(alike: bool | None) -> str:
    return {True: "alike", False: "unlike", None: "inconclusive"}[alike]
