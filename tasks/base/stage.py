"""The base class of all stages: the fingerprint of their inputs, reuse, retries, the manifest and the MLflow run."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic

from prefect import task
from prefect.cache_policies import NO_CACHE

from reprise.artifacts.errors import RepriseError
from reprise.artifacts.files.atomic import link_folder
from reprise.artifacts.files.digests import differences, digest_of
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.manifests import (
    LOGS,
    MANIFEST,
    Manifest,
    discard_damage,
    output_digests,
    verified_manifest,
)
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.store.runs import Failure, StageStatus, State
from reprise.artifacts.tracking.journal import TrackedRun
from reprise.tasks.base.context import Context, OutputT, Phase, Result
from reprise.tasks.base.prefect_ui import log_info, log_warning
from reprise.tasks.base.series import Skipped

_DIFFERENCES_SHOWN = 4


def state_after(error: BaseException) -> State:
    """Ctrl-C and Prefect's cancel arrive as exceptions that are not Exceptions."""
    if isinstance(error, Skipped):
        return "skipped"
    return "failed" if isinstance(error, Exception) else "cancelled"


def describe_failure(error: Exception, stage: str | None) -> Failure:
    if isinstance(error, RepriseError):
        return Failure(stage=stage, message=str(error), log=error.log, exit_code=error.exit_code)
    return Failure(stage=stage, message=without_secrets(f"{type(error).__name__}: {error}"))


class Stage(ABC, Generic[OutputT]):
    """One step of a run. A subclass gives `name`, `output_type`, `reads` and `produce`, and a line in flows/graph.py.

    It works in the folder `NAME/FINGERPRINT/`, where the fingerprint is the digest of `reads()`. If that folder has an
    intact result, the result is reused and `produce` is not called.
    """

    name: ClassVar[str]
    output_type: type[OutputT]
    reusable: ClassVar[bool] = True
    """False for a stage whose result is about the world outside the run, which can change."""

    @classmethod
    def run_in(cls, context: Context) -> None:
        """What the graph calls. Override it to pass arguments to the stage, or to run it only sometimes."""
        cls(context).run()

    @classmethod
    def check_early(cls, context: Context) -> None:
        """Raises InputError right after the check stage, so that a late stage does not fail only after training."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.phase = context.phase or Phase("", context.run.recipe, is_first=True, is_last=True)
        self.recipe = self.phase.recipe
        self.title = self.name if self.phase.is_last else f"{self.name}.{self.phase.name}"
        """As logs and `status` show it. The folder goes by `name`, so results outlast the renaming of a phase."""

    @abstractmethod
    def reads(self) -> dict[str, Any]:
        """Every setting and input that the result depends on, as JSON."""

    @abstractmethod
    def produce(self) -> OutputT:
        """Does the work in `self.folder`, and checks it."""

    def require_ready(self) -> None:
        """Raises InputError if `produce` is bound to fail. Called before any device is taken."""

    def prepare(self) -> None:
        """Called before `produce`. Its time does not count as the stage's."""

    def metrics(self, output: OutputT) -> dict[str, float]:
        """Figures for the manifest and MLflow."""
        return {}

    def report(self, output: OutputT) -> None:
        """Tells the user and the run's record about the result, whether it is new or reused."""

    def did_no_work(self, output: OutputT) -> bool:
        """Whether `produce` found its output elsewhere, so that the stage counts as reused."""
        return False

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return flatten({**self.reads(), "forced": self.context.run.times_forced(self.name, self.phase.name)})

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

    def log_info(self, message: str) -> None:
        log_info(self.title, message)

    def log_warning(self, message: str) -> None:
        log_warning(self.title, message)

    def run(self) -> Result[OutputT]:
        status = StageStatus(state="running")
        with self._recorded(status):
            earlier, status.reason = self.context.with_retries(self.title, self._earlier_result)
            if earlier is None:
                self.context.with_retries(self.title, self.require_ready)
        if earlier is None:
            if status.reason:
                self.log_info(f"running again, because {status.reason}")
            self.prepare()

        # Prefect's cache cannot see whether files still exist, so reuse is decided above.
        @task(name=self.title, task_run_name=self.title, cache_policy=NO_CACHE, persist_result=False)
        def stage_task(*after: Result[Any]) -> Result[OutputT]:
            with self._recorded(status):
                return self._execute(earlier, status)

        results = self.context.results
        results[self.name] = stage_task(*(results[name] for name in self.context.needs if name in results))
        self.log_info(f"reused, because {status.reason}" if status.reused else f"done in {status.seconds:.0f} s")
        return results[self.name]

    @contextmanager
    def _recorded(self, status: StageStatus) -> Iterator[None]:
        """Notes in the run's record how long the block took, and how it failed."""
        run, start = self.context.run, time.monotonic()
        run.record.progress.stages[self.title] = status
        run.save()
        try:
            yield
        except BaseException as error:
            status.state = state_after(error)
            if isinstance(error, Exception) and status.state == "failed":
                run.record.progress.failure = describe_failure(error, self.title)
            raise
        finally:
            status.seconds = round(status.seconds + time.monotonic() - start, 2)
            run.save()
        if status.state == "running":
            del run.record.progress.stages[self.title]  # not started yet: the pool stage may run first

    def _earlier_result(self) -> tuple[Manifest | None, str | None]:
        """The manifest to reuse, if there is one, and the reason to show to the user."""
        folder = self.folder
        if not self.reusable:
            return None, None
        other = None if folder.exists() else self._take_over()
        try:
            earlier = verified_manifest(folder, self.context.workspace.digests)
            reason = f"run {other} has made it" if other else "its inputs have not changed"
            return earlier, reason if earlier else self._why_it_runs_again()
        except DamagedError as error:
            discard_damage(folder, self.context.workspace.digests)
            return None, f"its earlier result is damaged: {error}"

    def _take_over(self) -> str | None:
        """Links to the same result in a run that this one reuses, and returns that run's id."""
        run, workspace = self.context.run, self.context.workspace
        place = self.folder.relative_to(run.folder)
        for other in run.record.reuses:
            with suppress(DamagedError, OSError):  # `gc` may be removing it
                if verified_manifest(workspace.runs / other / place, workspace.digests):
                    link_folder(workspace.runs / other / place, self.folder)
                    run.record.reused_from[place.as_posix()] = other
                    return other
        return None

    def _why_it_runs_again(self) -> str | None:
        """None if it runs for the first time."""
        if Attempt.count(self.logs):
            return "its last attempt did not finish"
        others = []
        for file in self.folder.parent.glob(f"*/{MANIFEST}"):
            with suppress(DamagedError):
                others.append(Manifest.read(file))
        if not (others := [each for each in others if each.stage == self.title]):
            return None
        before = max(others, key=lambda each: each.finished).reads
        if before.get("forced") != self.inputs["forced"]:
            return "`--from` asked for it"
        changes = differences(before, self.inputs)
        more = len(changes) - _DIFFERENCES_SHOWN
        return "; ".join(changes[:_DIFFERENCES_SHOWN]) + f"; and {more} more" * (more > 0)

    def _execute(self, earlier: Manifest | None, status: StageStatus) -> Result[OutputT]:
        status.fingerprint = self.fingerprint
        self.context.run.save()
        self.tracked.log_params(self.inputs)
        if self.phase.name:
            self.tracked.set_tags({"reprise.phase": self.phase.name, "mlflow.runName": self.title})
        manifest = earlier or self._produce_with_manifest()
        output = self.output_type.model_validate(manifest.output)
        self.tracked.log_metrics(manifest.metrics)
        tags = {"output": manifest.output, "reprise": {"folder": self.folder, "code": manifest.code}}
        self.tracked.set_tags(flatten(tags))
        self.tracked.log_file(self.folder / MANIFEST)
        self.report(output)
        self.tracked.set_state("completed")
        if self.did_no_work(output):
            status.reason = "its output exists already"
        status.state, status.reused = "completed", earlier is not None or self.did_no_work(output)
        return Result(output, self.folder, manifest.digest)

    def _produce_with_manifest(self) -> Manifest:
        start = time.monotonic()
        self.logs.mkdir(parents=True, exist_ok=True)
        self.tracked.set_state("running")
        try:
            output = self.context.with_retries(self.title, self.produce)
            manifest = Manifest(
                stage=self.title,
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
