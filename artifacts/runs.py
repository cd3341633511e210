"""A run: its folder, and the record of where it stands."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from reprise.artifacts.documents import Document
from reprise.artifacts.errors import InputError
from reprise.artifacts.locks import is_locked, locked
from reprise.artifacts.outputs import SetScore, Verdict
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.rehearsals import Rehearsal

STAGES = ("check", "image", "pool", "train", "convert", "evaluate", "promote")
_WITH_OCCASIONAL_STAGES = (*STAGES[:2], "reward", "twin", *STAGES[2:-1], "champion", "publish", STAGES[-1])
RECORD = "run.json"
REPORT = "report.html"
_LOCK = "lock"
_LOCK_TRIES = 10
_CRASHED = "The flow's process has gone. Its job may still run: a retry attaches to it, and `down` stops it."

State = Literal["running", "completed", "skipped", "failed", "cancelled"]


class StageStatus(BaseModel):
    state: State
    reused: bool = False
    seconds: float = 0.0
    fingerprint: str | None = None
    reason: str | None = None
    """Why it was reused, or was not."""


class Failure(BaseModel):
    stage: str | None
    message: str
    log: Path | None = None
    exit_code: int = 1


class Progress(BaseModel):
    """How far the latest attempt has come."""

    state: State = "running"
    attempt: str | None = None
    is_stopping: bool = False
    """It has been cancelled, and waits for a last checkpoint."""
    ended: float | None = None
    skipped_because: str | None = None
    stages: dict[str, StageStatus] = {}
    step: int = 0
    model: str | None = None
    """The export, relative to the run's folder."""
    eval: tuple[SetScore, ...] = ()
    verdict: Verdict | None = None
    warnings: tuple[str, ...] = ()
    failure: Failure | None = None


class StartingPoint(BaseModel):
    """The champion when the run began. Neither field is set if there was none."""

    version: str | None = None
    folder: Path | None = None


class RunStatus(Document):
    """The part of a record that a list of runs shows."""

    kind: Literal["pipeline", "image", "evaluate", "rehearsal"] = "pipeline"
    series: str | None = None
    created: float = Field(default_factory=time.time)
    progress: Progress = Progress()


class RunRecord(RunStatus):
    recipe: Recipe
    subject: Path | None = None
    """The model that a run of the kind `evaluate` scores."""
    rehearsal: Rehearsal | None = None
    """What a run of that kind stands for."""
    snapshots: dict[str, Path] = {}
    """For the `selection` of each data source, the copy that the run reads."""
    champion: StartingPoint | None = None
    essence: dict[str, str] = {}
    """Digests of all that makes a run of a series new."""
    forced: dict[str, int] = {}
    """How often `--from` has forced each stage. It is part of the fingerprint, so earlier results stay."""
    revised_by: list[str] = []
    """The flow runs whose overrides and `--from` have been applied, so that Retry in the UI does not repeat them."""


class Run:
    def __init__(self, folder: Path, record: RunRecord) -> None:
        self.id = folder.name
        self.folder = folder
        self.cluster_folder = folder / "pool" / "cluster"
        self.record = record

    @classmethod
    def open(cls, folder: Path) -> "Run":
        return cls(folder, RunRecord.read(folder / RECORD))

    @property
    def recipe(self) -> Recipe:
        """The user's, with the snapshots and the champion in place of what it names."""
        record = self.record
        settings = record.recipe.model_dump(mode="json")
        train = settings["data"]["train"]
        written = (*(train if isinstance(train, list) else [train]), *settings["eval"]["sets"])
        for own, source in zip(written, (*record.recipe.data.sources, *record.recipe.eval.sets), strict=True):
            if snapshot := record.snapshots.get(source.selection):
                own |= source.redirected_to(snapshot)
        if record.recipe.model.start_from == "champion" and record.champion and record.champion.folder:
            settings["model"]["path"] = str(record.champion.folder)
            settings["promote"]["name"] = record.recipe.registered_name
        recipe = Recipe.model_validate(settings)
        return recipe.without_training() if record.kind == "evaluate" else recipe

    def save(self) -> None:
        self.record.write(self.folder / RECORD)

    def revise(self, overrides: Sequence[str], directory: Path, from_stage: str | None) -> None:
        """Changes the recipe for this retry and all later ones, and forces `from_stage` and what follows it."""
        if self.record.rehearsal:
            raise InputError(f"Run {self.id} is a rehearsal, which cannot be continued. Rehearse again.")
        self.record.recipe = override_recipe(self.record.recipe, overrides, directory)
        if from_stage:
            if from_stage not in STAGES:
                raise InputError(f"There is no stage `{from_stage}`. The stages are {', '.join(STAGES)}.")
            for stage in STAGES[STAGES.index(from_stage) :]:
                self.record.forced[stage] = self.record.forced.get(stage, 0) + 1

    def summary(self) -> dict[str, Any]:
        return summarise(self.folder, self.record)


def summarise(folder: Path, status: RunStatus) -> dict[str, Any]:
    """What `run`, `retry` and `status` print."""
    progress = status.progress
    if progress.state == "running" and not is_locked(folder / _LOCK):
        progress = as_crashed(RunStatus.read(folder / RECORD).progress)
    stages = {name: StageStatus(state="skipped") for name in STAGES if progress.state != "running"} | progress.stages
    return {
        "run": folder.name,
        "dir": str(folder),
        "kind": status.kind,
        "series": status.series,
        "created": status.created,
        **progress.model_dump(mode="json", exclude={"attempt", "is_stopping", "stages"}),
        "stages": {name: stages[name].model_dump() for name in _WITH_OCCASIONAL_STAGES if name in stages},
        "model": str(folder / progress.model) if progress.model else None,
        "promoted": bool(progress.verdict and progress.verdict.promoted),
        "report": str(folder / REPORT) if progress.ended else None,
    }


def as_crashed(progress: Progress) -> Progress:
    """How an attempt has ended whose flow is gone."""
    if progress.state == "running":
        progress.state = "cancelled" if progress.is_stopping else "failed"
        stage = next((name for name, status in progress.stages.items() if status.state == "running"), None)
        if stage:
            progress.stages[stage].state = progress.state
        if not progress.is_stopping:
            progress.failure = Failure(stage=stage, message=_CRASHED)
    return progress


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Holds the run against every other flow."""
    with ExitStack() as stack:
        # Whoever closes the record of a crashed flow holds it for a moment.
        for _ in range(_LOCK_TRIES):
            with suppress(BlockingIOError):
                stack.enter_context(locked(folder / _LOCK, wait=False))
                break
        else:
            raise InputError(f"Run {folder.name} is going on in another process. Wait for it, or cancel it.")
        yield
