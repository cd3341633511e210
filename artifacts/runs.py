"""A run: its folder, and the record of where it stands."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from reprise.artifacts.documents import Document
from reprise.artifacts.errors import InputError
from reprise.artifacts.locks import is_locked, locked
from reprise.artifacts.outputs import SetScore, Verdict
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.schema import Recipe

STAGES = ("check", "image", "pool", "train", "convert", "evaluate", "promote")
RECORD = "run.json"
_LOCK = "lock"
_CRASHED = "The flow's process has gone. Its job may still run: a retry attaches to it, and `down` stops it."

State = Literal["running", "completed", "skipped", "failed", "cancelled"]


class StageStatus(BaseModel):
    state: State
    reused: bool = False
    seconds: float = 0.0
    fingerprint: str | None = None


class Failure(BaseModel):
    stage: str | None
    message: str
    log: Path | None = None
    exit_code: int = 1


class Progress(BaseModel):
    """How far the latest attempt has come."""

    state: State = "running"
    stages: dict[str, StageStatus] = {}
    step: int = 0
    model: str | None = None
    """The export, relative to the run's folder."""
    eval: tuple[SetScore, ...] = ()
    verdict: Verdict | None = None
    warnings: tuple[str, ...] = ()
    failure: Failure | None = None


class RunRecord(Document):
    recipe: Recipe
    created: float = Field(default_factory=time.time)
    forced: dict[str, int] = {}
    """How often `--from` has forced each stage. It is part of the fingerprint, so earlier results stay."""
    revised_by: list[str] = []
    """The flow runs whose overrides and `--from` have been applied, so that Retry in the UI does not repeat them."""
    progress: Progress = Progress()


class Run:
    def __init__(self, folder: Path, record: RunRecord) -> None:
        self.id = folder.name
        self.folder = folder
        self.cluster_folder = folder / "pool" / "cluster"
        self.record = record

    @classmethod
    def open(cls, folder: Path) -> "Run":
        return cls(folder, RunRecord.read(folder / RECORD))

    def save(self) -> None:
        self.record.write(self.folder / RECORD)

    def revise(self, overrides: Sequence[str], directory: Path, from_stage: str | None) -> None:
        """Changes the recipe for this retry and all later ones, and forces `from_stage` and what follows it."""
        self.record.recipe = override_recipe(self.record.recipe, overrides, directory)
        if from_stage:
            if from_stage not in STAGES:
                raise InputError(f"There is no stage `{from_stage}`. The stages are {', '.join(STAGES)}.")
            for stage in STAGES[STAGES.index(from_stage) :]:
                self.record.forced[stage] = self.record.forced.get(stage, 0) + 1

    def summary(self) -> dict[str, Any]:
        """What `run`, `retry` and `status` print."""
        progress = self.record.progress
        if progress.state == "running" and not is_locked(self.folder / _LOCK):
            progress = _as_crashed(Run.open(self.folder).record.progress)
        stages = {name: progress.stages.get(name, StageStatus(state="skipped")) for name in STAGES}
        if progress.state == "running":
            stages = {name: stages[name] for name in STAGES if name in progress.stages}
        return {
            "run": self.id,
            "dir": str(self.folder),
            "created": self.record.created,
            **progress.model_dump(mode="json"),
            "stages": {name: status.model_dump() for name, status in stages.items()},
            "model": str(self.folder / progress.model) if progress.model else None,
            "promoted": bool(progress.verdict and progress.verdict.promoted),
        }


def _as_crashed(progress: Progress) -> Progress:
    if progress.state == "running":
        stage = next((name for name, status in progress.stages.items() if status.state == "running"), None)
        if stage:
            progress.stages[stage].state = "failed"
        progress.state = "failed"
        progress.failure = Failure(stage=stage, message=_CRASHED)
    return progress


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Holds the run against every other flow."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / _LOCK, wait=False))
        except BlockingIOError:
            raise InputError(f"Run {folder.name} is going on in another process. Wait for it, or cancel it.") from None
        yield
