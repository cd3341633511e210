"""What one attempt at a run hands to its stages."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from reprise.artifacts.formats.outputs import Output
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.journal import TrackedRun
from reprise.artifacts.tracking.notices import Notices
from reprise.artifacts.tracking.server import MlflowServer
from reprise.tasks.base.prefect_artifacts import ArtifactPublisher

OutputT = TypeVar("OutputT", bound=Output)


@dataclass(frozen=True)
class Result(Generic[OutputT]):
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


@dataclass(frozen=True)
class Context:
    workspace: Workspace
    run: Run
    code: Path
    mlflow: MlflowServer
    pipeline_run: TrackedRun
    board: ArtifactPublisher
    notices: Notices
    results: dict[str, Result[Any]] = field(default_factory=dict)
    """Of the stages so far. Of a stage that each phase has, the latest."""
    phase: Phase | None = None

    def for_each_phase(self) -> list["Context"]:
        phases = self.run.recipe.each_phase()
        return [
            replace(self, phase=Phase(name, recipe, is_first=not index, is_last=index == len(phases) - 1))
            for index, (name, recipe) in enumerate(phases.items())
        ]
