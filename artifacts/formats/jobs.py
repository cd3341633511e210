"""What the flow tells each Ray job, as job.json. A job knows nothing else.

The job.json of a finished run is read again, so the stored names of these fields must stay.
"""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, model_validator

from reprise.artifacts.files.documents import Document
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.outputs import Part, StartingModel
from reprise.artifacts.recipe.retired import without_retired
from reprise.artifacts.recipe.schema import Alarms, Convert, Precision, Recovery
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Placement, Rollout
from reprise.artifacts.recipe.sections.train import Train


class Attempt:
    """The folder of one attempt at a job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = folder / "job.json"
        self.log = folder / "job.log"
        self.events = EventLog(folder / "events.jsonl")
        self.scale = folder / "scale.json"
        self.stop = folder / "stop"
        """If it is there, a train job saves its last whole step, and ends."""

    def is_told_to_stop(self) -> bool:
        return self.stop in self.folder.iterdir()  # listing the folder makes NFS forget that the file was missing

    @classmethod
    def numbered(cls, logs: Path, number: int) -> "Attempt":
        return cls(logs / f"attempt-{number}")

    @staticmethod
    def count(logs: Path) -> int:
        return len(list(logs.glob("attempt-*")))


class Scale(Document):
    """What `reprise scale` asks of a running train job."""

    replicas: int


class Job(Document):
    output: Path
    pool: Pool
    model: StartingModel

    @model_validator(mode="before")
    @classmethod
    def _drop_retired_keys(cls, stored: Any) -> Any:
        return without_retired(stored)


class Questions(BaseModel):
    """One held-out set or task of an evaluation."""

    model_config = Document.model_config

    name: str
    file: Path
    """A set's prompts, or the requests of a task of lm-evaluation-harness."""
    responses: Annotated[Path, Field(alias="answers")]
    """Where the trained model's responses are to be stored."""
    baseline: Path | None
    """Where the starting model's responses are kept between runs. They may not be there yet."""


class SetToScore(Questions):
    samples: int
    temperature: float
    top_p: float
    top_k: int | None


class EvaluateJob(Job):
    export: Path
    precision: Precision
    sets: list[SetToScore]
    tasks: list[Questions]
    context_tokens: int
    max_new_tokens: int
    rollout: Rollout
    reward: Reward
    recovery: Recovery


class PeriodicEval(BaseModel):
    """Held-out evaluation during training (`eval.every`)."""

    every: int
    sets: dict[str, Path]
    max_new_tokens: int


class ValidationJob(BaseModel):
    sets: dict[str, Path]
    every: int | None
    patience: int | None


class EarlierRates(BaseModel):
    """The success rates that another run has stored."""

    run: str
    file: Path
    starts_over: bool
    """Whether this run starts from the model that the other did, and not from its result."""


class TrainJob(Job):
    seed: int
    teacher: Path | None = None
    precision: Precision | None
    """None leaves the choice to the accelerator, on the pool's own hardware."""
    prompts: Path
    parts: tuple[Part, ...] = ()
    context_tokens: int
    """The most that a prompt and its response can have."""
    reward: Reward
    algorithm: Algorithm
    train: Train
    rollout: Rollout
    placement: Placement
    alarms: Alarms
    recovery: Recovery
    periodic_eval: Annotated[PeriodicEval | None, Field(alias="checkup")]
    validation: ValidationJob | None = None
    may_keep_the_start: bool = False
    """The model is an earlier phase's result, which is kept if validation finds no better checkpoint."""
    lineage: dict[str, Any]
    resume_from: Path | None
    earlier_rates: EarlierRates | None = None
    baselines: dict[Precision, EvaluateJob] = {}
    """The starting model's evaluation that is still to do, for each precision that the job may run in."""


class FixedBatchJob(TrainJob):
    """Has the trainer alone score a given batch and find its gradient, for `reprise parity`."""

    batch: Path


class ConvertJob(Job):
    checkpoint: Path
    convert: Convert
    generator: str
    generator_devices: int
