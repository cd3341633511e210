"""What the record of a rehearsal holds, beside the small recipe that it runs."""

from pathlib import Path

from reprise.artifacts.outputs import Output
from reprise.artifacts.recipe.schema import Recipe


class Twin(Output):
    """A tiny random model with another's architecture, tokenizer and template."""

    folder: Path
    seed: int
    stop_id: int
    last_words: tuple[int, int]
    """The range of ids after which it ends its answer."""
    notes: tuple[str, ...] = ()
    """Where the original's config and tokenizer disagree."""


class SurveyedSet(Output):
    """A data set as a whole, of which a rehearsal's stages take the start."""

    name: str
    rows: int
    longest: int
    limits: tuple[int, ...]
    """For each source, the length of that start."""
    trial: Path
    """Prompts from all over it, on which the reward is tried."""


class Rehearsal(Output):
    original: Recipe
    twins: tuple[Twin, ...]
    """Of the model, and of its teacher if it has one."""
    sets: tuple[SurveyedSet, ...]
    """The training set first."""
    warnings: tuple[str, ...]


class RewardTried(Output):
    rows: int
    answers: int
    rows_accepted: int
    """Those whose own answer was found right."""
    errors: tuple[str, ...]


class TwinsMade(Output):
    parameters: tuple[int, ...]
    are_new: bool


class Judged(Output):
    reasons: tuple[str, ...]
