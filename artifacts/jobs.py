"""What the flow tells each Ray job. A job knows nothing else."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from reprise.artifacts.documents import Document
from reprise.artifacts.events import EventLog
from reprise.artifacts.outputs import StartingModel
from reprise.artifacts.recipe.schema import Algorithm, Convert, Pool, Precision, Reward, Rollout, Train


class Attempt:
    """The folder of one attempt at a job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = folder / "job.json"
        self.log = folder / "job.log"
        self.events = EventLog(folder / "events.jsonl")


class Job(Document):
    output: Path
    pool: Pool
    model: StartingModel


class TrainJob(Job):
    seed: int
    precision: Precision | None
    """None leaves the choice to the accelerator, on the pool's own hardware."""
    prompts: Path
    longest_prompt: int
    reward: Reward
    algorithm: Algorithm
    train: Train
    rollout: Rollout
    lineage: dict[str, Any]
    resume_from: Path | None


class ConvertJob(Job):
    checkpoint: Path
    convert: Convert


class SetToScore(BaseModel):
    name: str
    prompts: Path
    conditions: str
    baseline: Path
    """Where the starting model's answers are kept between runs. They may not be there yet."""


class EvaluateJob(Job):
    export: Path
    precision: Precision
    sets: list[SetToScore]
    longest_prompt: int
    max_new_tokens: int
    cache_tokens: int
    reward: Reward
