"""What the record of a rehearsal holds, beside the small recipe that it runs."""

from pathlib import Path

from reprise.artifacts.formats.outputs import Output
from reprise.artifacts.recipe.schema import StoredRecipe


class TinyModel(Output):
    """A tiny random model with another's architecture, tokenizer and template."""

    folder: Path
    seed: int
    stop_id: int
    last_words: tuple[int, int]
    """The range of ids after which it ends its response."""
    notes: tuple[str, ...] = ()
    """Where the original's config and tokenizer disagree."""


class RehearsalSet(Output):
    """A data set as a whole, of which a rehearsal's stages take a sample."""

    name: str
    rows: int
    longest: int
    limits: tuple[int, ...]
    """For each source, the `limit` that takes that sample."""
    trial: Path | None
    """Prompts from all over it, on which the reward is tried. No reward sees a supervised set."""
    phase: str = ""
    longest_example: int = 0
    """Of a supervised set, the most tokens of a prompt with its response."""


class Rehearsal(Output):
    original: StoredRecipe
    twins: tuple[TinyModel, ...]
    """The tiny model that stands in for the policy, and one for each teacher."""
    sets: tuple[RehearsalSet, ...]
    """Of each phase, the training set and those for validation. The evaluation's follow the last phase's."""
    warnings: tuple[str, ...]


class RewardCheck(Output):
    rows: int
    answers: int
    """The number of responses that were graded."""
    rows_accepted: int
    """Those whose own answer scored more than half."""
    rows_without_gold: int = 0
    errors: tuple[str, ...]


class TinyModelsMade(Output):
    parameters: tuple[int, ...]
    are_new: bool


class Judged(Output):
    reasons: tuple[str, ...]
