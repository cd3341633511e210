"""What each stage hands to the next. Names of files are relative to the stage's folder."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from reprise.artifacts.formats.problems import Metric
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.data import TemplateOptions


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
    """Covers the token ids, all that the reward gets, and the mix, but not the way in which a file was saved."""
    longest: int
    parts: tuple[Part, ...] = ()
    tokens: TokenLengths | None = None
    """Of all prompts, those that were left out too."""
    problems: dict[str, int] = {}
    """How many rows have each kind of problem."""
    labels: dict[str, int] = {}
    """How many rows have each answer, if the answers are labels."""
    longest_example: int = 0
    """For `sft`: the most tokens of a prompt with its response."""
    distinct: int | None = None
    """Of an evaluation set: its problems, which are fewer than its rows if some repeat."""
    repeats: int = 1
    """Of an evaluation set: the fewest rows that any problem has."""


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
    validation: tuple[PromptSet, ...] = ()
    eval: tuple[PromptSet, ...]
    warnings: tuple[str, ...]

    @property
    def sets(self) -> tuple[PromptSet, ...]:
        return self.eval if self.train == NO_TRAINING else (self.train, *self.validation, *self.eval)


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
    """Empty if a phase has not improved on the model that it was given."""
    step: int
    """That of the checkpoint: the best on the validation sets, or else the last."""
    precision: Precision
    last_step: int | None = None
    ending: str = ""
    """Why it ended before its last step, if it did."""


class Exported(Output):
    folder: str
    tensors: int
    bytes: int
    checked_with: str
    logprob_error: float
    """How far the export's log-probabilities are from the trainer's."""


class Measures(Output):
    """The results of one model on one set."""

    accuracy: float
    """The mean over the problems of each one's mean score, which is from 0 to 1."""
    accuracy_low: float
    accuracy_high: float
    pass_at: dict[str, float]
    """pass@k, by k. Empty if each problem has one response."""
    majority: float | None
    cut_off: float
    failed: int
    """Responses without a reward. They score 0 if the agent failed, and otherwise are left out of the mean."""


class LabelScore(Output):
    label: str
    rows: int
    accuracy: float
    baseline: float | None = None


class Confusion(Output):
    label: str
    taken_for: str | None
    """None if the response named no label, or several."""
    responses: int


class FinishedGain(Output):
    """The part of a gain that was made where both models finished their responses, so that length cannot explain it."""

    share: float
    """The share of the set on which both finished."""
    gain: float
    """As a share of the whole set, like the gain that it is a part of."""
    low: float
    high: float


class SetScore(Measures):
    name: str
    rows: int
    """Its problems. Rows that repeat one count once."""
    samples: int
    """The fewest responses that any problem has."""
    metric: Metric = "accuracy"
    """`accuracy` if neither model got partial credit. Otherwise the fields of that name hold mean scores."""
    answers: str
    """The file with the model's responses."""
    conditions: str
    """The fingerprint of the prompts and settings. Scores are comparable only where it is the same."""
    starting_model: Measures | None = None
    """None, like the three below, for a model that is scored on its own."""
    baseline: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, the paired 95% interval of the gain."""
    both_finished: FinishedGain | None = None
    """If either model has responses that were cut off without an answer."""
    labels: tuple[LabelScore, ...] = ()
    """If the answers are labels."""
    confusions: tuple[Confusion, ...] = ()
    """The commonest first."""

    @property
    def baseline_responses(self) -> str:
        return f"{self.name}.baseline.parquet"


class Scores(Output):
    sets: tuple[SetScore, ...]


class PhaseScore(Output):
    """What one phase of a recipe added on one set."""

    phase: str
    set: str
    before: float
    accuracy: float
    low: float
    high: float
    """With `low`, the paired 95% interval of the gain over the phase before."""
    cut_off: float


class Published(Output):
    uri: str | None
    """Of the export's folder. None if MLflow has refused a copy that the recipe did not ask for."""
    copied_bytes: int


class Usage(Output):
    device_hours: float = 0.0
    generated_tokens: int = 0
    trained_tokens: int = 0
    cost: float | None = None
    """At `pool.price`, if the recipe gives one."""

    def __add__(self, other: "Usage") -> "Usage":
        amounts = {name: [each for each in (own, getattr(other, name)) if each is not None] for name, own in self}
        return Usage.model_validate({name: sum(known) if known else None for name, known in amounts.items()})


class Verdict(Output):
    name: str
    version: str
    promoted: bool
    reasons: tuple[str, ...]
    rival: str | None = None
    """The version that was the champion."""
