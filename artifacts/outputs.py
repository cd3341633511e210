"""What each stage hands to the next. Names of files are relative to the stage's folder."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from reprise.artifacts.recipe.data import TemplateOptions
from reprise.artifacts.recipe.schema import Precision


class Output(BaseModel):
    model_config = ConfigDict(frozen=True)


class Part(Output):
    """The rows that one source gives a set. They follow those of the source before."""

    rows: int
    weight: float | None = None
    digest: str = ""


class TokenLengths(Output):
    min: int
    median: int
    p95: int
    max: int


class PromptSet(Output):
    name: str
    file: str
    rows: int
    digest: str
    """Of the token ids, all that the reward gets and the mix. The way in which a file was saved does not count."""
    longest: int
    parts: tuple[Part, ...] = ()
    tokens: TokenLengths | None = None
    """Of all prompts, those that were left out too."""
    problems: dict[str, int] = {}
    """How many rows have each kind of problem."""


NO_TRAINING = PromptSet(name="train", file="", rows=0, digest="", longest=0)
"""The training set of a run that only evaluates."""


class StartingModel(Output):
    folder: Path
    digest: str
    stop_ids: tuple[int, ...]
    template_options: TemplateOptions = {}


class TeacherModel(Output):
    folder: Path
    digest: str


class Inputs(Output):
    model: StartingModel
    teacher: TeacherModel | None = None
    train: PromptSet
    eval: tuple[PromptSet, ...]
    warnings: tuple[str, ...]

    @property
    def sets(self) -> tuple[PromptSet, ...]:
        return self.eval if self.train == NO_TRAINING else (self.train, *self.eval)


class Environment(Output):
    digest: str
    python: Path
    """The engines' interpreter, on the pool's nodes."""
    built: bool
    """False when an earlier run had built it."""
    image: str | None = None
    """NAME@sha256:DIGEST, for a pool that starts containers."""


class Cluster(Output):
    address: str
    devices: int


class Trained(Output):
    checkpoint: str
    step: int
    precision: Precision


class Exported(Output):
    folder: str
    tensors: int
    bytes: int
    checked_with: str
    logprob_error: float
    """How far that, on the export, is from the trainer."""


class Measures(Output):
    """Of one model on one set."""

    accuracy: float
    """The mean over the problems of each one's share of right answers."""
    accuracy_low: float
    accuracy_high: float
    pass_at: dict[str, float]
    """By k. Empty for one answer to each problem."""
    majority: float | None
    cut_off: float
    failed: int
    """Answers whose reward or episode failed. They count as neither right nor wrong."""


class SetScore(Measures):
    name: str
    rows: int
    samples: int
    """Answers to each row."""
    answers: str
    conditions: str
    """A digest of the prompts and settings. Scores are comparable only where it is the same."""
    starting_model: Measures | None = None
    """None, like the three below, for a model that is scored on its own."""
    baseline: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, the paired 95% interval of the gain."""

    @property
    def baseline_answers(self) -> str:
        return f"{self.name}.baseline.parquet"


class Scores(Output):
    sets: tuple[SetScore, ...]


class Published(Output):
    uri: str
    """Of the export's folder."""
    copied_bytes: int


class Verdict(Output):
    name: str
    version: str
    promoted: bool
    reasons: tuple[str, ...]
    rival: str | None = None
    """The version that was the champion."""
