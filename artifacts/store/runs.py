"""A run's folder: its record (`run.json`), its latest job, and the summary that `reprise status` prints."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import DamagedError, Document
from reprise.artifacts.files.locks import is_locked, locked
from reprise.artifacts.files.model_files import split_revision
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.manifests import LOGS
from reprise.artifacts.formats.outputs import PhaseScore, SetScore, Usage, Verdict
from reprise.artifacts.formats.rehearsals import Rehearsal
from reprise.artifacts.formats.sweeps import Sweep
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.schema import Recipe, StoredRecipe
from reprise.artifacts.recipe.sections.data import Source

STAGES = ("check", "image", "pool", "train", "convert", "evaluate", "promote")
"""Every summary lists these, as skipped if they did not run. flows/graph.py declares the stages."""
RECORD = "run.json"
REPORT = "report.html"
FORK = "fork"
"""The folder in which a fork keeps the checkpoint that it began with."""
_LOCK = "lock"
_LOCK_TRIES = 10
_CLOSING_TRIES = 600
_GO_ON = "The same command, or a retry, goes on with the run."
_CRASHED = f"The flow's process has gone. Its job may still run. {_GO_ON}"
# The doctor's job and a parity comparison's are not the run's own work.
_OTHER_JOBS = ("pool", "parity")
# A job holds the pool's lease only once it has imported the engines.
_START_SECONDS = 120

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
    flow_has_gone: bool = False
    """It was killed, or its machine was. Its job may have gone on."""
    ended: float | None = None
    skipped_because: str | None = None
    stages: dict[str, StageStatus] = {}
    step: int = 0
    model: str | None = None
    """The export, relative to the run's folder."""
    eval: tuple[SetScore, ...] = ()
    phases: tuple[PhaseScore, ...] = ()
    verdict: Verdict | None = None
    warnings: tuple[str, ...] = ()
    gaming_signs: tuple[str, ...] = ()
    usage: dict[str, Usage] = {}
    """By stage, over all attempts. It is counted when an attempt ends."""
    failure: Failure | None = None


class StartingPoint(BaseModel):
    """The champion when the run began. Neither field is set if there was none."""

    version: str | None = None
    folder: Path | None = None


class Fork(BaseModel):
    run: str
    phase: str
    step: int
    checkpoint: Path
    earlier: dict[str, str] = {}
    """The `title` of each fork that an earlier phase of that run began with, by the phase."""

    @property
    def origins(self) -> dict[str, str]:
        return self.earlier | {self.phase: self.title}

    @property
    def title(self) -> str:
        return f"run {self.run} at step {self.step}" + f" of {self.phase}" * bool(self.phase)


class RunStatus(Document):
    """The part of a record that a list of runs shows."""

    kind: Literal["pipeline", "image", "evaluate", "rehearsal", "sweep"] = "pipeline"
    name: str | None = None
    tags: dict[str, str] = {}
    note: str | None = None
    is_trial: bool = False
    """It ends after its evaluation, and registers nothing."""
    parent: str | None = None
    """The sweep that it is a trial of."""
    fork: Fork | None = None
    sweep: Sweep | None = None
    series: str | None = None
    created: float = Field(default_factory=time.time)
    progress: Progress = Progress()


class RunRecord(RunStatus):
    recipe: StoredRecipe
    subject: Path | None = None
    """The model that a run of the kind `evaluate` scores."""
    rehearsal: Rehearsal | None = None
    """For a run of the kind `rehearsal`, the full-size recipe and its tiny models."""
    snapshots: dict[str, Path] = {}
    """For the `selection` of each data source, the copy that the run reads."""
    champion: StartingPoint | None = None
    commits: dict[str, str] = {}
    """For each model on the hub, as the recipe names it, the commit that the run reads."""
    series_digests: Annotated[dict[str, str], Field(alias="essence")] = {}
    """Digests of its inputs. A run of a series is skipped if none differs from the last run's."""
    command: str | None = None
    """A digest of the parameters with which it was started."""
    inputs: dict[str, str] = {}
    """Digests of the user's files, as they were when the check stage last passed."""
    continued_by: list[str] = []
    """The flow runs that went on with it in place of starting one of their own."""
    reuses: list[str] = []
    """The runs whose finished stages it takes over where the fingerprints are equal."""
    reused_from: dict[str, str] = {}
    """For each stage folder that it has taken over, as STAGE/FINGERPRINT, the run that made it."""
    stage_names: tuple[str, ...] = STAGES
    """The stages of its graph, in order, as its latest attempt found them. `--from` names one."""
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
        """The recipe that the stages read: the user's, with data snapshots, pinned commits and the champion put in."""
        record, resolved = self.record, self.record.recipe.resolved()
        settings = resolved.model_dump(mode="json")
        self._redirect(settings["eval"]["sets"], resolved.eval.sets)
        phases = zip(settings["phases"], resolved.each_phase().values(), strict=False)
        for written, phase in [(settings, resolved), *phases]:
            self._redirect(written["data"]["train"], phase.data.sources)
            self._redirect(written["validation"]["sets"], phase.validation.sets)
            if teacher := phase.algorithm.teacher.path:
                written["algorithm"]["teacher"]["path"] = self.pinned(teacher)
        settings["model"]["path"] = self.pinned(resolved.model.path)
        if record.recipe.model.start_from == "champion" and record.champion and record.champion.folder:
            settings["model"]["path"] = str(record.champion.folder)
            settings["promote"]["name"] = record.recipe.registered_name
        recipe = Recipe.model_validate(settings)
        return recipe.without_training() if record.kind == "evaluate" else recipe

    def pinned(self, model: str) -> str:
        commit = self.record.commits.get(model)
        return f"{split_revision(model)[0]}@{commit}" if commit else model

    def _redirect(self, written: Any, sources: Sequence[Source]) -> None:
        for own, source in zip(written if isinstance(written, list) else [written], sources, strict=True):
            if snapshot := self.record.snapshots.get(source.selection):
                own |= source.redirected_to(snapshot)

    def save(self) -> None:
        self.record.write(self.folder / RECORD)

    def revise(self, overrides: Sequence[str], directory: Path, from_stage: str | None) -> None:
        """Changes the recipe for this retry and all later ones, and forces `from_stage` and what follows it."""
        if self.record.rehearsal:
            raise InputError(f"Run {self.id} is a rehearsal, which cannot be continued. Rehearse again.")
        if self.record.sweep and self.record.sweep.trials and (overrides or from_stage):
            raise InputError(f"Run {self.id} is a sweep, whose trials must stay comparable. Start a new one.")
        changes = [each for each in overrides if not each.startswith(("promote", "storage", "pool", "recovery"))]
        if self.record.parent and self.record.is_trial and (changes or from_stage):
            raise InputError(f"Run {self.id} is a sweep's trial, which must stay as it was tried. Fork it instead.")
        self.record.recipe = override_recipe(self.record.recipe, overrides, directory)
        if not from_stage:
            return
        phases = [each["name"] for each in self.record.recipe.phases]
        stages = self.record.stage_names
        if from_stage in stages:
            forced = list(stages[stages.index(from_stage) :])
        elif from_stage in phases:
            forced = [f"train.{name}" for name in phases[phases.index(from_stage) :]]
        else:
            of_phases = f" The phases are {', '.join(phases)}." if phases else ""
            raise InputError(f"There is no stage `{from_stage}`. The stages are {', '.join(stages)}.{of_phases}")
        for stage in forced:
            self.record.forced[stage] = self.record.forced.get(stage, 0) + 1

    def times_forced(self, stage: str, phase: str) -> int:
        return self.record.forced.get(stage, 0) + self.record.forced.get(f"{stage}.{phase}", 0)

    def summary(self) -> dict[str, Any]:
        return summarise(self.folder, self.record)


class SubmittedJob:
    """What a run's folder says of a job, which may have gone on after its flow was killed."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.stage_folder = attempt.folder.parents[1]
        self.stage = self.stage_folder.parent.name
        self.awaited = attempt.folder / "awaited"
        """This file exists from the submission until a flow has read how the job ended."""

    @classmethod
    def latest(cls, run_folder: Path) -> "SubmittedJob | None":
        found = run_folder.glob(f"*/*/{LOGS}/attempt-*/job.json")
        specs = [spec for spec in found if spec.relative_to(run_folder).parts[0] not in _OTHER_JOBS]
        return cls(Attempt(max(specs, key=lambda spec: spec.stat().st_mtime_ns).parent)) if specs else None

    @property
    def step(self) -> int:
        """The last step that it has trained."""
        steps = (event.step for event in self.attempt.events.read_latest() if event.kind == "metrics")
        return max(steps, default=0) if self.stage == "train" else 0

    @property
    def ending(self) -> Event | None:
        events = self.attempt.events.read_latest()
        return next((each for each in events if each.kind in ("stopped", "result", "error")), None)

    @property
    def has_unread_result(self) -> bool:
        return self.awaited.exists() and (ending := self.ending) is not None and ending.kind == "result"

    def is_alive(self) -> bool:
        """Ask only while no flow holds the pool, since a flow's lease looks like the job's."""
        if self.ending:
            return False
        attempt = self.attempt
        is_waiting = self.awaited.exists() and not attempt.events.path.exists() and not attempt.stop.exists()
        is_starting = is_waiting and time.time() - attempt.spec.stat().st_mtime < _START_SECONDS
        return is_starting or is_locked(self.stage_folder.parents[1] / "pool" / "cluster" / "lease")

    def let_save(self, seconds: float) -> int | None:
        """Tells a job without a flow to save and stop. Gives the checkpoint's step, if it writes one in time."""
        if not self.is_alive():
            return None
        self.attempt.stop.touch()
        deadline = time.monotonic() + (seconds if self.step else 0)
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        return ending.step if (ending := self.ending) and ending.kind == "stopped" else None


def summarise(folder: Path, status: RunStatus) -> dict[str, Any]:
    """What `run`, `retry` and `status` print."""
    progress = status.progress
    if progress.state == "running" and not is_locked(folder / _LOCK):
        progress = as_crashed(RunStatus.read(folder / RECORD).progress)
    if progress.state in ("running", "failed") and (job := SubmittedJob.latest(folder)):
        progress = _updated_from(job, progress.model_copy(deep=True))
    stages = progress.stages if progress.state == "running" or status.sweep else _with_skipped(progress.stages)
    return {
        "run": folder.name,
        "dir": str(folder),
        "kind": status.kind,
        "series": status.series,
        "created": status.created,
        **status.model_dump(mode="json", include={"name", "tags", "note", "parent", "fork", "sweep"}),
        "trial": status.is_trial,
        **progress.model_dump(mode="json", exclude={"attempt", "is_stopping", "stages"}),
        "stages": {name: stage.model_dump() for name, stage in stages.items()},
        "model": os.path.normpath(folder / progress.model) if progress.model else None,
        "promoted": bool(progress.verdict and progress.verdict.promoted),
        "report": str(folder / REPORT) if progress.ended else None,
    }


def _updated_from(job: SubmittedJob, progress: Progress) -> Progress:
    """Adds what the job has done since a flow last wrote the record."""
    if progress.state == "running":
        if not job.ending and job.awaited.exists():  # a flow that attaches has yet to catch up
            progress.step = max(progress.step, job.step)
        return progress
    is_alive = job.is_alive()
    if not (is_alive or (progress.flow_has_gone and job.awaited.exists())):
        return progress
    fingerprint, ending = job.stage_folder.name, job.ending
    name = next((name for name, each in progress.stages.items() if each.fingerprint == fingerprint), job.stage)
    stage = progress.stages.setdefault(name, StageStatus(state="failed", fingerprint=fingerprint))
    progress.step, progress.flow_has_gone = max(progress.step, job.step), True
    if is_alive:
        progress.state = stage.state = "running"
        progress.failure = progress.ended = None
    elif ending and ending.kind == "result":
        stage.state = "completed"
        message = f"The flow's process has gone, and its {name} job has finished since. {_GO_ON}"
        progress.failure = Failure(stage=None, message=message)
    elif ending and ending.kind == "error":
        progress.failure = Failure(stage=name, message=ending.message, log=ending.log or job.attempt.log)
    else:
        progress.failure = Failure(stage=name, message=f"The flow's process has gone, and so has its job. {_GO_ON}")
    return progress


def _with_skipped(stages: Mapping[str, StageStatus]) -> dict[str, StageStatus]:
    """The stages in the order in which they ran. One that did not run stands before the first later one that did."""
    order = list(stages)
    for index, name in enumerate(STAGES):
        if name not in stages:
            later = (at for at, title in enumerate(order) if title.partition(".")[0] in STAGES[index + 1 :])
            order.insert(next(later, len(order)), name)
    return {name: stages.get(name) or StageStatus(state="skipped") for name in order}


def as_crashed(progress: Progress) -> Progress:
    """Marks an attempt whose flow has died as failed, or as cancelled if it was stopping."""
    if progress.state == "running":
        progress.state = "cancelled" if progress.is_stopping else "failed"
        stage = next((name for name, status in progress.stages.items() if status.state == "running"), None)
        if stage:
            progress.stages[stage].state = progress.state
        if not progress.is_stopping:
            progress.failure, progress.flow_has_gone = Failure(stage=stage, message=_CRASHED), True
    return progress


@contextmanager
def run_lock(folder: Path) -> Iterator[None]:
    """Locks the run against every other flow."""
    with ExitStack() as stack:
        for tries in count(1):
            with suppress(BlockingIOError):
                stack.enter_context(locked(folder / _LOCK, wait=False))
                break
            if tries >= _LOCK_TRIES and not (tries < _CLOSING_TRIES and _is_being_closed(folder)):
                raise InputError(f"Run {folder.name} is going on in another process. Wait for it, or cancel it.")
        yield


def _is_being_closed(folder: Path) -> bool:
    """Whether a killed flow's run is being closed, which holds the lock until its report is written."""
    with suppress(FileNotFoundError, DamagedError):
        progress = RunStatus.read(folder / RECORD).progress
        return progress.flow_has_gone and not progress.ended
    return False
