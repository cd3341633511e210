"""A comparison of two set-ups: its terms, which are stored before any result is read, and its verdict."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.documents import Document
from reprise.artifacts.files.locks import locked
from reprise.artifacts.formats.outputs import Output
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.section import Section
from reprise.artifacts.store.workspace import Workspace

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
    recipes: tuple[Recipe, ...] = ()
    """Of each side, if the comparison makes its own runs."""


class ScoredBatch(Output):
    """What one trainer made of the fixed batch, beside the files BATCH and LOGPROBS."""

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


class Comparison:
    """The same runs make the same one, in any order, so that they cannot be judged again by other margins."""

    def __init__(self, workspace: Workspace, sides: Sequence[Sequence[str]]) -> None:
        self.id = f"parity-{digest_of(sorted(map(sorted, sides)))[:12]}"
        self.folder = workspace.root / "comparisons" / self.id
        self.lock: Path = self.folder / "lock"
        self.verdict = self.folder / "verdict.json"
        self.plot = self.folder / "parity.png"
        self.terms = self.folder / "terms.json"

    def stored_terms(self) -> Terms | None:
        return Terms.read(self.terms) if self.terms.exists() else None

    def agree_on(self, margins: Margins, recipes: Sequence[Recipe] = ()) -> Terms:
        """The margins that were given explicitly hold, unless a result may have been seen under others."""
        with locked(self.folder / "terms.lock"):
            terms = self.stored_terms()
            wanted = terms.margins.model_copy(update=margins.model_dump(exclude_unset=True)) if terms else margins
            if terms and wanted.model_dump() == terms.margins.model_dump():
                return terms
            if terms and (terms.recipes or self.verdict.exists()):
                fixed = ", ".join(f"{name}={value:g}" for name, value in terms.margins)
                raise InputError(
                    f"The margins for these runs are fixed: {fixed}. One that is chosen after the results proves "
                    "nothing. Leave the margins out, or compare new runs."
                )
            (terms := Terms(margins=wanted, recipes=tuple(recipes))).write(self.terms)
            return terms
