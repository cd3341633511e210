"""What all stages share: a fingerprint of their inputs, reuse, the manifest, and the record in MLflow."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE

from reprise.artifacts.digests import digest_of
from reprise.artifacts.documents import DamagedError
from reprise.artifacts.errors import RepriseError
from reprise.artifacts.manifests import LOGS, MANIFEST, Manifest, discard_damage, output_digests, verified_manifest
from reprise.artifacts.outputs import Output
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.redaction import without_credentials
from reprise.artifacts.runs import Failure, Run, StageStatus, State
from reprise.artifacts.tracking import TrackedRun, Tracker
from reprise.artifacts.workspace import Workspace
from reprise.tasks.progress import say, warn

OutputT = TypeVar("OutputT", bound=Output)


@dataclass(frozen=True)
class Context:
    workspace: Workspace
    run: Run
    code: Path
    tracker: Tracker
    pipeline_run: TrackedRun


@dataclass(frozen=True)
class Result(Generic[OutputT]):
    output: OutputT
    folder: Path
    digest: str


def state_after(error: BaseException) -> State:
    """Ctrl-C and Prefect's cancel arrive as exceptions that are not Exceptions."""
    return "failed" if isinstance(error, Exception) else "cancelled"


def describe_failure(error: Exception, stage: str | None) -> Failure:
    if isinstance(error, RepriseError):
        return Failure(stage=stage, message=str(error), log=error.log, exit_code=error.exit_code)
    return Failure(stage=stage, message=without_credentials(f"{type(error).__name__}: {error}"))


class Stage(ABC, Generic[OutputT]):
    name: ClassVar[str]
    output_type: type[OutputT]
    reusable: ClassVar[bool] = True
    """False for a stage whose result is about the world outside the run, which can change."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.recipe = context.run.record.recipe

    @abstractmethod
    def reads(self) -> dict[str, Any]:
        """Every setting and input that the result depends on, as JSON."""

    @abstractmethod
    def produce(self) -> OutputT:
        """Does the work in `self.folder`, and checks it."""

    def require_ready(self) -> None:
        """Raises InputError if `produce` is bound to fail. Called before any device is taken."""

    def prepare(self) -> None:
        """Called before `produce`, and outside the stage's task and time."""

    def metrics(self, output: OutputT) -> dict[str, float]:
        return {}

    def report(self, output: OutputT) -> None:
        """Tells the user and the run's record about the result, whether it is new or reused."""

    def did_no_work(self, output: OutputT) -> bool:
        return False

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return flatten({**self.reads(), "forced": self.context.run.record.forced.get(self.name, 0)})

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.inputs)[:12]

    @property
    def folder(self) -> Path:
        return self.context.run.folder / self.name / self.fingerprint

    @property
    def logs(self) -> Path:
        return self.folder / LOGS

    @cached_property
    def tracked(self) -> TrackedRun:
        return self.context.pipeline_run.child(self.name, self.fingerprint)

    def say(self, message: str) -> None:
        say(self.name, message)

    def run(self) -> Result[OutputT]:
        status = StageStatus(state="running")
        with self._recorded(status):
            earlier = self._earlier_result()
            if earlier is None:
                self.require_ready()
        if earlier is None:
            self.prepare()

        # Prefect's cache cannot see whether files still exist, so reuse is decided above.
        @task(name=self.name, task_run_name=self.name, cache_policy=NO_CACHE, persist_result=False)
        def stage_task() -> Result[OutputT]:
            with self._recorded(status):
                return self._execute(earlier, status)

        result = stage_task()
        self.say("reused" if status.reused else f"done in {status.seconds:.0f} s")
        return result

    @contextmanager
    def _recorded(self, status: StageStatus) -> Iterator[None]:
        """Keeps the run's record true of the block: its time, and how it failed."""
        run, start = self.context.run, time.monotonic()
        run.record.progress.stages[self.name] = status
        run.save()
        try:
            yield
        except BaseException as error:
            status.state = state_after(error)
            if isinstance(error, Exception):
                run.record.progress.failure = describe_failure(error, self.name)
            raise
        finally:
            status.seconds = round(status.seconds + time.monotonic() - start, 2)
            run.save()
        if status.state == "running":
            del run.record.progress.stages[self.name]  # it has yet to start, and the pool may come first

    def _earlier_result(self) -> Manifest | None:
        folder = self.folder
        try:
            return verified_manifest(folder, self.context.workspace.digests) if self.reusable else None
        except DamagedError as error:
            warn(self.name, f"the earlier result is damaged ({error}), so the stage runs again")
            discard_damage(folder, self.context.workspace.digests)
            return None

    def _execute(self, earlier: Manifest | None, status: StageStatus) -> Result[OutputT]:
        status.fingerprint = self.fingerprint
        self.context.run.save()
        self.tracked.log_params(self.inputs)
        manifest = earlier or self._produce_with_manifest()
        output = self.output_type.model_validate(manifest.output)
        self.tracked.log_metrics(manifest.metrics, at=manifest.finished)
        tags = {"output": manifest.output, "reprise": {"folder": self.folder, "code": manifest.code}}
        self.tracked.set_tags(flatten(tags))
        self.tracked.log_file(self.folder / MANIFEST)
        self.report(output)
        self.tracked.set_state("completed")
        status.state, status.reused = "completed", earlier is not None or self.did_no_work(output)
        return Result(output, self.folder, manifest.digest)

    def _produce_with_manifest(self) -> Manifest:
        start = time.monotonic()
        self.logs.mkdir(parents=True, exist_ok=True)
        self.tracked.set_state("running")
        try:
            output = self.produce()
            manifest = Manifest(
                stage=self.name,
                fingerprint=self.fingerprint,
                reads=self.inputs,
                output=output.model_dump(mode="json"),
                files=output_digests(self.folder, self.context.workspace.digests),
                metrics={**self.metrics(output), "seconds/stage": time.monotonic() - start},
                code=self.context.code.name,
                finished=time.time(),
            )
            manifest.write(self.folder / MANIFEST)
        except BaseException as error:
            self.tracked.set_state(state_after(error))
            raise
        return manifest
