"""What a stage is given: the run, its phase, the results of earlier stages, and where to report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.outputs import Environment, Inputs, Output, StartingModel
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.journal import TrackedRun
from reprise.artifacts.tracking.server import MlflowServer
from reprise.artifacts.tracking.webhook import WebhookOutbox
from reprise.engines.pools.jobs_api import JobsApi
from reprise.tasks.base.prefect_ui import ArtifactPublisher, log_warning
from reprise.tasks.base.retry import with_retries

if TYPE_CHECKING:
    from reprise.engines.evaluation.harness import Harness

T = TypeVar("T")
OutputT = TypeVar("OutputT", bound=Output)


@dataclass(frozen=True)
class Result(Generic[OutputT]):
    """What a stage has made. Later stages put its `digest`, which is that of its files, in their fingerprints."""

    output: OutputT
    folder: Path
    digest: str


@dataclass(frozen=True)
class Phase:
    name: str
    """Empty in a recipe without phases."""
    recipe: Recipe
    is_first: bool
    is_last: bool


class JobPool(Protocol):
    """The Ray cluster that runs the stages' jobs. tasks/pool.py implements it."""

    environment: Environment
    api: JobsApi

    def take(self) -> None: ...

    def release(self) -> None: ...

    def preemption(self) -> str | None: ...

    def despite_preemption(self, work: Callable[[], T]) -> T: ...

    def submit(self, job_id: str, module: str, attempt: Attempt) -> None: ...


@dataclass
class Shared:
    """What stages leave for later ones besides their results. None of it is stored."""

    checked: dict[str, Result[Inputs]] = field(default_factory=dict)
    """The check stage's result for each phase, by the phase's name."""
    harness_tasks: "Sequence[Harness]" = ()
    pool: JobPool | None = None
    may_train: bool = True
    """False when a model has been chosen, and no other may take its place."""
    keeps_pool: bool = False
    """The pool is a sweep's, and outlasts this run."""
    watch: Callable[[Path, Event, int], None] | None = None
    """Gets the last phase's folder, each of its metrics, and its last step. It may raise Skipped to end the run."""
    trained_from: StartingModel | None = None
    """The model from which the train stage's checkpoint was trained."""
    rival_responses: dict[str, dict[str, Path]] = field(default_factory=dict)
    """The files of newly scored responses, by the rival's title and then by the set's fingerprint."""


@dataclass(frozen=True)
class Context:
    workspace: Workspace
    run: Run
    code: Path
    """The frozen copy of Reprise that this attempt's jobs run."""
    mlflow: MlflowServer
    pipeline_run: TrackedRun
    publisher: ArtifactPublisher
    notices: WebhookOutbox
    results: dict[str, Result[Any]] = field(default_factory=dict)
    """Of the stages so far, by name. For a stage that each phase has, the latest."""
    shared: Shared = field(default_factory=Shared)
    phase: Phase | None = None
    needs: tuple[str, ...] = ()
    """The stages that this one depends on, as the graph declares them."""
    early_checks: "Sequence[Callable[[Context], None]]" = ()
    """The `check_early` of each of the run's stages. The check stage calls them."""
    may_skip: bool = False
    """Whether a run of a series may end as skipped, if nothing has changed."""

    def result(self, stage: str, output_type: type[OutputT]) -> Result[OutputT]:
        """The result of an earlier stage, such as `context.result("convert", Exported)`."""
        result = self.results[stage]
        assert isinstance(result.output, output_type), f"The {stage} stage makes no {output_type.__name__}."
        return result

    @property
    def pool(self) -> JobPool:
        assert self.shared.pool, "A stage that runs a job must come after the pool in the graph."
        return self.shared.pool

    @property
    def recipe_file(self) -> Path:
        """A retry can change the recipe, so each recipe that a run has had is a file of its own."""
        return self.run.folder / "recipes" / f"recipe-{digest_of(self.run.recipe.model_dump(mode='json'))[:12]}.yaml"

    def for_each_phase(self) -> list["Context"]:
        phases = self.run.recipe.each_phase()
        return [
            replace(self, phase=Phase(name, recipe, is_first=not index, is_last=index == len(phases) - 1))
            for index, (name, recipe) in enumerate(phases.items())
        ]

    def with_retries(self, stage: str, work: Callable[[], T]) -> T:
        """Retries `work` while a service is down, and says so under the stage's name."""
        return with_retries(work, self.run.record.recipe.recovery.retries, partial(log_warning, stage))
